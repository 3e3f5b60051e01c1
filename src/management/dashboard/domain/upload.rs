//! Replaces a domain's redirect map with an uploaded file, after a review of the diff.
//!
//! The server keeps no state between the two steps, so the browser sends the file twice. The Apply
//! button carries a review token: the active version and a hash of the file and its options. A file
//! is applied only if both are still those of the review.

use askama::Template;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::DomainContext;
use super::report::ReportSection;
use crate::management::dashboard::context::{HandlerResult, PageContext};
use crate::management::dashboard::page::{PageError, is_field_error};
use crate::management::form::Form;
use crate::redirect_map::formats::MapFormat;
use crate::service::redirect_maps::{ApplyOptions, ApplyOutcome, Precondition};
use crate::service::{self, Error};

const STATUS_OPTIONS: [(&str, &str); 6] = [
    ("", "The format's default"),
    ("301", "301 Moved Permanently"),
    ("302", "302 Found"),
    ("303", "303 See Other"),
    ("307", "307 Temporary Redirect"),
    ("308", "308 Permanent Redirect"),
];

#[derive(Template)]
#[template(
    path = "domain_upload.html",
    config = "src/management/dashboard/askama.toml"
)]
struct UploadPage<'a> {
    domain: &'a DomainContext<'a>,
    form: &'a Form,
    result: Option<UploadResult>,
    error: Option<&'a PageError>,
}

struct UploadResult {
    section: ReportSection,
    review_token: String,
    /// Whether Apply was pressed for another file or other options than the reviewed ones.
    is_review_outdated: bool,
}

pub fn show_upload_page(context: &PageContext) -> HandlerResult {
    let domain = &DomainContext::load(context)?;
    let page = UploadPage {
        domain,
        form: &Form::default(),
        result: None,
        error: None,
    };
    domain.render_tab("upload", None, &page)
}

pub fn submit_upload(context: &PageContext) -> HandlerResult {
    let domain = &DomainContext::load(context)?;
    let (form, file) = context.parse_upload()?;
    let (result, error) = match review_or_apply(domain, &form, &file) {
        Ok(result) => (Some(result), None),
        Err(error) => (None, Some(PageError::from(error))),
    };
    let error = error.as_ref();
    domain.render_tab(
        "upload",
        error,
        &UploadPage {
            domain,
            form: &form,
            result,
            error,
        },
    )
}

fn review_or_apply(
    DomainContext { context, host }: &DomainContext,
    form: &Form,
    file: &[u8],
) -> service::Result<UploadResult> {
    let option_values = ["format", "status", "skipInvalid"].map(|name| form.get(name));
    let input_hash = xxh3_64_with_seed(file, xxh3_64(option_values.join("\n").as_bytes()));
    let token_prefix = format!("{input_hash:016x}:");
    let reviewed_version = (form.get("reviewToken").strip_prefix(&token_prefix))
        .and_then(|version| version.parse().ok());
    let options = ApplyOptions {
        format: form.parse_variant("format")?,
        default_status: form.parse_number("status")?,
        dry_run: reviewed_version.is_none(),
        skip_invalid: form.has_field("skipInvalid"),
        precondition: reviewed_version.map_or(Precondition::None, |version| {
            Precondition::Versions(vec![version])
        }),
    };
    let report = (context.services.redirect_maps)
        .apply_file(&context.principal, host, file, &options)
        .map_err(|error| match error {
            Error::PreconditionFailed(_) => Error::Conflict(
                "the map has changed since the review; review the changes again".into(),
            ),
            error => error,
        })?;
    Ok(UploadResult {
        review_token: format!("{token_prefix}{}", report.version.unwrap_or(0)),
        is_review_outdated: options.dry_run && form.has_field("reviewToken"),
        section: ReportSection { report },
    })
}
