//! `carom backup` and `carom restore`.
//!
//! A backup is the output of `export --all`. It appears under its name only once it is complete and
//! on disk, and only its owner can read it.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::error::UsageError;
use super::import::to_command_error;
use super::output::print_to_stderr;
use super::{CommandResult, database};
use crate::service::import_export::dump;
use crate::store::{Store, generate_random_id};

const PRIVATE_FILE_MODE: u32 = 0o600;
const SECRETS_NOTICE: &str = "contains private keys and other secrets";

/// Write a consistent backup of the database, with mode 0600; nodes can keep running
#[derive(clap::Args)]
#[group(id = "backup")]
#[command(after_help = "Examples:
  carom backup carom.backup --data-dir /var/lib/carom
  carom backup - --database postgres://db/carom | gzip > carom.backup.gz")]
pub struct BackupArgs {
    /// The file to create or replace, or - for standard output
    file: PathBuf,

    #[command(flatten, next_help_heading = "Database")]
    database: database::Args,
}

/// Load a backup into SQLite or Postgres, in one transaction, and invalidate all caches
#[derive(clap::Args)]
#[group(id = "restore")]
#[command(after_help = "Examples:
  carom restore carom.backup --data-dir /var/lib/carom --replace
  gunzip -c carom.backup.gz | carom restore - --database postgres://db/carom")]
pub struct RestoreArgs {
    /// A file from `carom backup` or `carom export --all`, or - for standard input
    file: PathBuf,

    /// Discard the links and domains that the database has now
    #[arg(long)]
    replace: bool,

    #[command(flatten, next_help_heading = "Database")]
    database: database::Args,
}

pub fn run_backup(args: &BackupArgs) -> CommandResult {
    let store = args.database.open_unmigrated_store()?;
    if args.file == Path::new("-") {
        restrict_stdout_permissions()?;
        let mut writer = BufWriter::new(io::stdout());
        // Unlike other commands, a backup must fail if its reader exits early.
        return Ok(dump::write_snapshot(&store, &mut writer, || {})
            .map_err(|error| format!("the backup is incomplete: {error}"))?);
    }
    let path = resolve_backup_path(&args.file)?;
    let temporary_path = path.with_added_extension(format!("{:x}.tmp", generate_random_id()));
    let result = write_backup_file(&store, &temporary_path, &path);
    if let Err(error) = result {
        drop(fs::remove_file(&temporary_path));
        return Err(match error.downcast::<io::Error>() {
            Ok(error) => format!("cannot write {}: {error}", args.file.display()).into(),
            Err(error) => error,
        });
    }
    let path = args.file.display();
    Ok(writeln!(
        io::stdout(),
        "Wrote {path} with mode 0600: it {SECRETS_NOTICE}."
    )?)
}

/// Follows symbolic links, and rejects an existing file that is not a backup, such as the database.
fn resolve_backup_path(path: &Path) -> CommandResult<PathBuf> {
    let Ok(metadata) = fs::metadata(path) else {
        return Ok(std::path::absolute(path)?);
    };
    let starts_with_header =
        || File::open(path).is_ok_and(|file| has_dump_header(&mut BufReader::new(file)));
    if !metadata.is_file() || (metadata.len() > 0 && !starts_with_header()) {
        let message = format!(
            "{} exists and is not a backup: give another file name",
            path.display()
        );
        return Err(UsageError(message).into());
    }
    Ok(fs::canonicalize(path)?)
}

fn has_dump_header(reader: &mut impl BufRead) -> bool {
    (reader.fill_buf()).is_ok_and(|prefix| dump::is_dump_header(&String::from_utf8_lossy(prefix)))
}

fn write_backup_file(store: &Store, temporary_path: &Path, path: &Path) -> CommandResult {
    let file = (OpenOptions::new().write(true).create_new(true))
        .mode(PRIVATE_FILE_MODE)
        .open(temporary_path)?;
    dump::write_snapshot(store, &mut BufWriter::new(&file), || {}).map_err(to_command_error)?;
    file.sync_all()?;
    fs::rename(temporary_path, path)?;
    Ok(File::open(path.parent().unwrap_or(path))?.sync_all()?)
}

/// Sets mode 0600 if standard output is a regular file, and says that the output has secrets.
pub fn restrict_stdout_permissions() -> CommandResult {
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if !stdout.metadata()?.is_file() {
        print_to_stderr(format_args!("The output {SECRETS_NOTICE}."));
        return Ok(());
    }
    match stdout.set_permissions(Permissions::from_mode(PRIVATE_FILE_MODE)) {
        Ok(()) => print_to_stderr(format_args!(
            "The file {SECRETS_NOTICE}, so its mode is 0600."
        )),
        // Under `sudo -u`, the file belongs to the calling user.
        Err(error) => print_to_stderr(format_args!(
            "The file {SECRETS_NOTICE}, and its mode cannot be set to 0600: {error}"
        )),
    }
    Ok(())
}

pub fn run_restore(args: &RestoreArgs) -> CommandResult {
    let file = match args.file == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(&args.file),
    };
    let path = args.file.display();
    let file = file.map_err(|error| UsageError(format!("cannot read {path}: {error}")))?;
    let services = args.database.open_without_policy(true)?;
    let row_count = dump::restore_dump(&services, file, args.replace).map_err(to_command_error)?;
    Ok(writeln!(
        io::stdout(),
        "Restored {row_count} rows. Restart any node that uses this database.\n\
         The API keys are now those of the backup. `carom keys create` issues another."
    )?)
}
