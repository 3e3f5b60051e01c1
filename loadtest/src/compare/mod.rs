//! `loadtest compare`: runs scenarios, measuring the servers of each one at a time.
//!
//! A missed target is reported as a result. An incorrect response or a lost click fails the
//! scenario, which then reports no measurements.

mod edits;
mod external_clients;
mod footprint;
mod http2;
mod link_options;
mod map_apply;
mod redirect_maps;
mod results;
mod safety;
mod scenarios;
mod targets;
mod tls;
mod traffic;
mod unknown_paths;
mod visitors;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use serde_json::json;

use self::results::{Sample, ScenarioResults};
use self::scenarios::{SCENARIOS, Scenario};
use crate::interrupt;
use crate::report::{self, Plots, Section};
use crate::testbed::process::run_command;
use crate::testbed::{Server, ServerKind, Testbed, machine};

const DEFAULT_SAMPLE_DURATION: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct CompareArgs {
    /// Scenarios to run [default: all except the long-running ones]
    #[arg(value_name = "SCENARIO", hide_possible_values = true,
          value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|scenario| scenario.name)))]
    scenarios: Vec<String>,
    /// Number of links in each server
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1_000..=100_000_000))]
    links: u32,
    /// Number of measurements of each server
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u8).range(1..=100))]
    rounds: u8,
    /// Duration of each measurement [default: 2, and 60 for carom in folding]
    #[arg(long, value_parser = crate::parse_seconds)]
    seconds: Option<Duration>,
    /// Measure only these servers
    #[arg(long, value_delimiter = ',')]
    servers: Vec<ServerKind>,
    /// The carom binary to measure; repeat it to compare builds [default: the one in this program's
    /// directory]
    #[arg(long, value_name = "PATH")]
    carom: Vec<PathBuf>,
    /// Run each node under this command, such as "perf record -g"
    #[arg(long, value_name = "COMMAND")]
    wrap: Option<String>,
    /// Store seeded databases in this directory and reuse them
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Only seed the databases that the scenarios need
    #[arg(long, requires = "keep")]
    seed_only: bool,
    /// Output directory for the reports
    #[arg(long, default_value = "target/loadtest", value_name = "DIR")]
    out: PathBuf,
}

impl CompareArgs {
    fn select_server_kinds(&self, scenario: &Scenario) -> Vec<ServerKind> {
        let is_requested =
            |kind: &ServerKind| self.servers.is_empty() || self.servers.contains(kind);
        scenario
            .servers
            .iter()
            .copied()
            .filter(is_requested)
            .collect()
    }

    /// Returns the scenarios to run, after checking that the programs they require are installed.
    fn select_scenarios(&self) -> Result<Vec<&'static Scenario>> {
        let mut selected = Vec::new();
        for scenario in SCENARIOS {
            let is_named = self.scenarios.iter().any(|name| name == scenario.name);
            let kinds = self.select_server_kinds(scenario);
            let is_runnable = !kinds.is_empty()
                && scenario
                    .required_server
                    .is_none_or(|kind| kinds.contains(&kind));
            ensure!(
                is_runnable || !is_named,
                "--servers excludes a server that {} requires",
                scenario.name
            );
            if is_named || is_runnable && self.scenarios.is_empty() && scenario.is_default {
                kinds
                    .into_iter()
                    .try_for_each(ServerKind::check_prerequisites)?;
                scenario
                    .external_client
                    .map(machine::find_program)
                    .transpose()?;
                selected.push(scenario);
            }
        }
        ensure!(
            !selected.is_empty(),
            "no default scenario has any of those servers"
        );
        Ok(selected)
    }

    fn resolve_builds(&self) -> Result<Vec<PathBuf>> {
        let default_paths = [std::env::current_exe()?.with_file_name("carom")];
        let paths = if self.carom.is_empty() {
            &default_paths[..]
        } else {
            &self.carom
        };
        let canonicalize_path = |path: &PathBuf| {
            path.canonicalize().with_context(|| {
                format!("no carom at {}: build it, or pass --carom", path.display())
            })
        };
        paths.iter().map(canonicalize_path).collect()
    }
}

pub fn format_scenario_list() -> String {
    let lines = SCENARIOS
        .iter()
        .map(|scenario| format!("\n  {:11} {}", scenario.name, scenario.title));
    format!("Scenarios:{}", lines.collect::<String>())
}

/// The state of a running scenario.
struct Benchmark {
    servers: Vec<Server>,
    round_count: usize,
    /// The value of `--seconds`.
    duration_override: Option<Duration>,
    results: ScenarioResults,
}

impl Benchmark {
    fn sample_duration(&self) -> Duration {
        self.duration_override.unwrap_or(DEFAULT_SAMPLE_DURATION)
    }

    fn iter_nodes(&mut self) -> impl Iterator<Item = &mut Server> {
        (self.servers.iter_mut()).filter(|server| server.kind.is_carom())
    }

    /// Measures each server once per round. `measure` receives the server and the round index.
    fn run_rounds(
        &mut self,
        mut measure: impl FnMut(&mut Server, usize) -> Result<Sample>,
    ) -> Result<()> {
        (0..self.round_count)
            .try_for_each(|round_index| self.run_round(|server| measure(server, round_index)))
    }

    fn run_round(&mut self, mut measure: impl FnMut(&mut Server) -> Result<Sample>) -> Result<()> {
        for (server_index, server) in self.servers.iter_mut().enumerate() {
            self.results
                .add_sample(server_index, server.run_resumed(&mut measure)?);
        }
        Ok(())
    }
}

pub fn run_comparison(args: &CompareArgs) -> Result<()> {
    let scenarios = args.select_scenarios()?;
    let mut kinds = scenarios
        .iter()
        .flat_map(|scenario| args.select_server_kinds(scenario));
    let needs_carom = kinds.any(ServerKind::has_database);
    let builds = if needs_carom {
        args.resolve_builds()?
    } else {
        Vec::new()
    };
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create {}", args.out.display()))?;
    interrupt::install_signal_handlers()?;

    let versions = read_versions(&builds)?;
    let mut summary = build_summary(args, &builds);
    let wrapper_command = args
        .wrap
        .iter()
        .flat_map(|wrap| wrap.split_whitespace())
        .map(String::from)
        .collect();
    let mut testbed = Testbed::new(
        args.links as usize,
        builds,
        wrapper_command,
        args.keep.as_deref(),
    )?;
    if args.seed_only {
        let kinds = scenarios
            .iter()
            .flat_map(|scenario| args.select_server_kinds(scenario));
        let mut database_kinds = kinds.filter(|kind| kind.has_database());
        return database_kinds.try_for_each(|kind| testbed.ensure_template(kind).map(drop));
    }
    let (mut sections, mut records, mut failed_scenarios) = (Vec::new(), Vec::new(), Vec::new());
    for scenario in scenarios {
        eprintln!("Running {}", scenario.name);
        let started_at = Instant::now();
        match run_scenario(scenario, args, &mut testbed) {
            Ok(results) => {
                records.push(results.to_json(scenario));
                summary.tables[0]
                    .rows
                    .extend(results.format_evaluation_rows(scenario));
                let section = results.into_section(scenario);
                println!("\n{}", section.to_markdown());
                eprintln!("  {} took {:.0?}", scenario.name, started_at.elapsed());
                sections.push(section);
            }
            Err(error) => {
                interrupt::ensure_not_interrupted()?;
                eprintln!("loadtest: {}: {error:#}", scenario.name);
                records.push(json!({ "name": scenario.name, "error": format!("{error:#}") }));
                summary
                    .notes
                    .push(format!("{} failed: {error:#}", scenario.name));
                failed_scenarios.push(scenario.name);
            }
        }
        // Written after every scenario, so that an interrupted run keeps its completed results.
        let json = json!({ "machine": machine::describe_machine(), "links": args.links, "scenarios": records });
        let all_sections: Vec<_> = [&summary].into_iter().chain(&sections).collect();
        report::write_report_files(&args.out, "compare", &versions, &all_sections, &json)?;
    }
    if sections.len() > 1 && !summary.tables[0].rows.is_empty() {
        println!("\n{}", summary.to_markdown());
    }
    eprintln!("Reports are in {}", args.out.display());
    ensure!(
        failed_scenarios.is_empty(),
        "failed: {}",
        failed_scenarios.join(", ")
    );
    Ok(())
}

fn run_scenario(
    scenario: &Scenario,
    args: &CompareArgs,
    testbed: &mut Testbed,
) -> Result<ScenarioResults> {
    let servers = testbed.start_servers(&args.select_server_kinds(scenario), scenario.setup)?;
    let results = ScenarioResults::new(&servers);
    let mut benchmark = Benchmark {
        servers,
        round_count: args.rounds.into(),
        duration_override: args.seconds,
        results,
    };
    (scenario.measure)(&mut benchmark)?;
    testbed.release_servers(benchmark.servers);
    Ok(benchmark.results)
}

/// Returns the versions of `builds`, separated by commas.
fn read_versions(builds: &[PathBuf]) -> Result<String> {
    let read_version = |binary| {
        let output = run_command(Command::new(binary).arg("--version"))?;
        Ok(output.trim_start_matches("carom ").to_owned())
    };
    match builds {
        [] => Ok("not measured".into()),
        _ => Ok(builds
            .iter()
            .map(read_version)
            .collect::<Result<Vec<_>>>()?
            .join(", ")),
    }
}

fn build_summary(args: &CompareArgs, builds: &[PathBuf]) -> Section {
    let mut notes = vec![format!(
        "{} links, {} rounds of {:?} per measurement, on {}. Each value is a median over the rounds, and each ratio is computed within a round.",
        args.links,
        args.rounds,
        args.seconds.unwrap_or(DEFAULT_SAMPLE_DURATION),
        machine::describe_machine()
    )];
    let additional_builds = builds.iter().zip(1..).skip(1);
    notes.extend(
        additional_builds
            .map(|(path, number)| format!("Names that end in .{number} ran {}.", path.display())),
    );
    Section {
        name: "summary".into(),
        title: "Targets".into(),
        tables: vec![targets::new_evaluation_table()],
        notes,
        plots: Plots::default(),
    }
}
