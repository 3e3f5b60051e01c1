//! Logging to stderr. A dedicated thread writes the log, so no event loop blocks on a pipe.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// New lines are dropped while this many are buffered.
const MAX_BUFFERED_LINES: usize = 4096;

#[derive(clap::Args)]
#[command(next_help_heading = "Logs")]
#[group(id = "logs")]
pub struct Args {
    #[arg(
        long,
        env = "CAROM_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    /// The log line format
    log_format: LogFormat,

    /// The minimum log level: error, warn, info or debug
    #[arg(
        long,
        env = "CAROM_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// Installs the global subscriber. Dropping the returned guard flushes the buffered lines.
pub fn init_logging(args: &Args) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_BUFFERED_LINES)
        .thread_name("log")
        .finish(io::stderr());
    let subscriber = tracing_subscriber::fmt()
        .with_writer(writer)
        .with_target(false);
    let subscriber = subscriber.with_max_level(args.log_level);
    match args.log_format {
        LogFormat::Text => subscriber.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
    guard
}

/// Runs `operation` and prints its warnings to stderr. For commands, which have no global
/// subscriber.
pub fn run_with_warnings<T>(operation: impl FnOnce() -> T) -> T {
    let subscriber = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(LevelFilter::WARN)
        .with_target(false)
        .with_ansi(false)
        .without_time();
    tracing::subscriber::with_default(subscriber.finish(), operation)
}
