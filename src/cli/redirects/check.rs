//! `carom redirects check`: validates a file and compares its responses with expected ones, offline.

use std::path::PathBuf;

use serde::Serialize;
use url::Url;

use super::format::{format_diagnostics, format_response};
use super::{FileArgs, read_file};
use crate::cli::CommandResult;
use crate::cli::error::UsageError;
use crate::cli::output::{EscapedText, OutputArgs};
use crate::model::Schemes;
use crate::redirect_map::formats::ParseOptions;
use crate::redirect_map::{MapRequest, MatchBuffers, RedirectMap};
use crate::service::redirect_maps::{DiagnosticSummary, check_file};
use crate::text_input::decode_input;

/// The host of an expected request that has only a path, without `--domain`.
const PLACEHOLDER_HOST: &str = "host.invalid";

#[derive(clap::Args)]
#[group(id = "check")]
pub struct Args {
    #[command(flatten)]
    file: FileArgs,
    /// The domain that the file is for [default: accept rules for any host]
    #[arg(long, value_name = "HOST")]
    domain: Option<String>,
    /// A CSV file of url,status,location rows to compare the map's responses with
    #[arg(long, value_name = "CSV")]
    expect: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CheckReport {
    format: &'static str,
    rule_count: usize,
    #[serde(flatten)]
    diagnostics: DiagnosticSummary,
    expectation_count: usize,
    mismatches: Vec<Mismatch>,
}

#[derive(Serialize)]
struct Mismatch {
    url: String,
    expected: String,
    actual: String,
}

pub fn run(args: &Args, schemes: &Schemes, output: &OutputArgs) -> CommandResult {
    let options = ParseOptions {
        format: args.file.format,
        default_status: args.file.status,
        host: args.domain.as_deref(),
    };
    let checked = check_file(&read_file(&args.file.file)?, options, schemes)?;
    let results = match &args.expect {
        Some(path) => compare_responses(&checked.map, options.host, &read_file(path)?)
            .map_err(|error| UsageError(format!("{}: {error}", path.display())))?,
        None => Vec::new(),
    };
    let report = CheckReport {
        format: checked.format.as_str(),
        rule_count: checked.map.rule_count(),
        diagnostics: checked.diagnostics,
        expectation_count: results.len(),
        mismatches: results.into_iter().flatten().collect(),
    };
    output.print(&report, || format_report(&report))?;
    match (report.diagnostics.error_count, report.mismatches.len()) {
        (0, 0) => Ok(()),
        (0, count) => Err(UsageError(format!("the map has unexpected responses ({count})")).into()),
        (count, _) => Err(UsageError(format!("the map has errors ({count})")).into()),
    }
}

/// Returns one result for each row of `csv_file`, which may have a header.
fn compare_responses(
    map: &RedirectMap,
    domain: Option<&str>,
    csv_file: &[u8],
) -> CommandResult<Vec<Option<Mismatch>>> {
    let base_url = Url::parse(&format!(
        "https://{}/",
        domain
            .unwrap_or(PLACEHOLDER_HOST)
            .trim()
            .trim_end_matches('.')
    ))?;
    let map_host = domain.and(base_url.host_str());
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .comment(Some(b'#'))
        .trim(csv::Trim::All)
        .from_reader(decode_input(csv_file));
    let (mut results, mut buffers) = (Vec::new(), MatchBuffers::default());
    for (row_index, row) in reader.records().enumerate() {
        let row = row?;
        let [url, status, location] = [0, 1, 2].map(|index| row.get(index).unwrap_or_default());
        if row.iter().all(str::is_empty)
            || (row_index == 0 && status.eq_ignore_ascii_case("status"))
        {
            continue;
        }
        let request_url = match url.starts_with('/') {
            true => Url::parse(&format!("{}{url}", base_url.origin().ascii_serialization())),
            false => Url::parse(url),
        };
        let (Ok(request_url), Ok(status), ..=3) = (request_url, status.parse::<u16>(), row.len())
        else {
            let line = row.position().map_or(0, csv::Position::line);
            return Err(
                format!("line {line} must be a URL or a path, a status, and a location").into(),
            );
        };
        let host = request_url.host_str().unwrap_or_default();
        let request = MapRequest {
            host: host.as_bytes(),
            is_subdomain: map_host.is_some_and(|map_host| map_host != host),
            path: request_url.path().as_bytes(),
            query: request_url.query().unwrap_or_default().as_bytes(),
        };
        let is_served = map_host.is_none_or(|map_host| {
            host.strip_suffix(map_host)
                .is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        });
        let (actual_status, actual_location) =
            (map.find(&mut buffers, request).filter(|_| is_served))
                .map_or((404, "".into()), |rule| {
                    (rule.status, String::from_utf8_lossy(rule.location))
                });
        // A relative location equals the absolute URL that it resolves to.
        let is_same_location = location.is_empty() == actual_location.is_empty()
            && request_url.join(location) == request_url.join(&actual_location);
        let format_result = |status, location: &str| {
            format_response(
                status,
                Some(location).filter(|location| !location.is_empty()),
            )
        };
        results.push(
            (status != actual_status || !is_same_location).then(|| Mismatch {
                url: url.to_owned(),
                expected: format_result(status, location),
                actual: format_result(actual_status, &actual_location),
            }),
        );
    }
    match results.is_empty() {
        true => Err("the file has no rows".into()),
        false => Ok(results),
    }
}

fn format_report(report: &CheckReport) -> EscapedText {
    let CheckReport {
        format,
        rule_count,
        diagnostics,
        expectation_count,
        mismatches,
    } = report;
    let mut lines = format_diagnostics(diagnostics);
    lines.extend(mismatches.iter().map(
        |Mismatch {
             url,
             expected,
             actual,
         }| format!("{url}: expected {expected}, got {actual}"),
    ));
    lines.push(format!(
        "{rule_count} rules ({format}), {} errors, {} warnings.",
        diagnostics.error_count, diagnostics.warning_count
    ));
    if *expectation_count > 0 {
        lines.push(format!(
            "{} of {expectation_count} responses are as expected.",
            expectation_count - mismatches.len()
        ));
    }
    EscapedText::from_lines(lines)
}
