//! The files of `carom import --output` and `--rejects`.
//!
//! They are opened before the import, so that an unwritable path stops it, and truncated only once
//! there are rows to write, so that a failed upload keeps their content.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::cli::CommandResult;
use crate::cli::error::UsageError;

/// The output, then the rejects.
pub struct OutputFiles([Option<OutputFile>; 2]);

struct OutputFile {
    file: File,
    /// False for a pipe or a device, and for standard output, which the shell may append to.
    needs_truncation: bool,
}

impl OutputFiles {
    pub fn open(
        output: Option<&Path>,
        rejects: Option<&Path>,
        input: &File,
    ) -> CommandResult<Self> {
        Ok(Self([
            output
                .map(|path| open_file(path, input, None))
                .transpose()?,
            rejects
                .map(|path| open_file(path, input, output))
                .transpose()?,
        ]))
    }

    pub fn truncate_files(self) -> io::Result<[Option<BufWriter<File>>; 2]> {
        for output in self
            .0
            .iter()
            .flatten()
            .filter(|output| output.needs_truncation)
        {
            output.file.set_len(0)?;
        }
        Ok(self
            .0
            .map(|output| output.map(|output| BufWriter::new(output.file))))
    }
}

/// Fails if `path` is the same file as `input` or `other_output`.
fn open_file(path: &Path, input: &File, other_output: Option<&Path>) -> CommandResult<OutputFile> {
    let get_file_id = |metadata: io::Result<Metadata>| {
        metadata
            .ok()
            .filter(|metadata| metadata.is_file())
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    let open_file_ids = [
        get_file_id(input.metadata()),
        other_output.and_then(|other_path| get_file_id(other_path.metadata())),
    ];
    if other_output == Some(path)
        || get_file_id(path.metadata())
            .is_some_and(|file_id| open_file_ids.contains(&Some(file_id)))
    {
        let path = path.display();
        let message = format!("{path} is in use by this import: name another file");
        return Err(UsageError(message).into());
    }
    let file = match is_dash(path) {
        true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        false => File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path),
    };
    let file = file.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    Ok(OutputFile {
        needs_truncation: !is_dash(path) && file.metadata()?.is_file(),
        file,
    })
}

pub fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}
