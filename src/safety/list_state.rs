//! Saves each list's accepted content in the data directory, so that a file that changed while the
//! node was stopped gets the same truncation checks as one that changes while it runs.
//!
//! A state file is optional: without a readable one, the list's current file is accepted.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

/// The file extension. Change it whenever the serialized types or the entries' hashes change.
const FORMAT_VERSION: &str = "v1";

pub(super) struct ListStateFile(PathBuf);

impl ListStateFile {
    pub fn new(data_directory: &Path, list_path: &str) -> Self {
        let file_name = format!("{:016x}.{FORMAT_VERSION}", xxh3_64(list_path.as_bytes()));
        Self(data_directory.join("lists").join(file_name))
    }

    pub fn load_state<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(&fs::read(&self.0).ok()?).ok()
    }

    /// Replaces the file atomically, and logs any error.
    pub fn save_state(&self, state: &impl Serialize) {
        let write_file = || -> Result<(), Box<dyn std::error::Error>> {
            self.0.parent().map(fs::create_dir_all).transpose()?;
            let temporary_path = self.0.with_extension("tmp");
            fs::write(&temporary_path, postcard::to_vec(state)?)?;
            Ok(fs::rename(temporary_path, &self.0)?)
        };
        if let Err(error) = write_file() {
            tracing::warn!(
                "cannot save a list's state to {}: {error}",
                self.0.display()
            );
        }
    }
}
