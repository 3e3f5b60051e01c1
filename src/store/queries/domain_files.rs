//! Queries for the static files of domains.

use crate::model::Millis;
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

/// A file without its content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileMetadata {
    pub host: String,
    /// Without a leading slash.
    pub path: String,
    pub content_type: String,
    pub size_bytes: i64,
    /// A hash of the content type and the content.
    pub digest: String,
    pub updated_at: Millis,
}

impl DbConnection<'_> {
    /// Returns the files of all domains, ordered by host and path.
    pub fn list_domain_files(&mut self) -> Result<Vec<FileMetadata>> {
        let sql = "SELECT host, path, content_type, size_bytes, digest, updated_at \
                   FROM carom.domain_files ORDER BY host, path";
        self.query_all(sql, &[], |row| {
            Ok(FileMetadata {
                host: row.get_text(0)?.to_owned(),
                path: row.get_text(1)?.to_owned(),
                content_type: row.get_text(2)?.to_owned(),
                size_bytes: row.get_int(3)?,
                digest: row.get_text(4)?.to_owned(),
                updated_at: row.get_int(5)?,
            })
        })
    }

    /// Returns `None` if `file` has been replaced or deleted since it was listed.
    pub fn read_domain_file(&mut self, file: &FileMetadata) -> Result<Option<Vec<u8>>> {
        self.query_optional(
            "SELECT content FROM carom.domain_files WHERE host = $1 AND path = $2 AND digest = $3",
            &[&file.host, &file.path, &file.digest].map(|text| Param::Text(text)),
            |row| Ok(row.get_blob(0)?.to_vec()),
        )
    }

    pub fn replace_domain_file(&mut self, file: &FileMetadata, content: &[u8]) -> Result<()> {
        self.delete_domain_file(&file.host, &file.path)?;
        self.execute(
            "INSERT INTO carom.domain_files \
             (host, path, content_type, size_bytes, digest, updated_at, content) \
             VALUES ($1, $2, $3, $4, $5, $6, $7)",
            &[
                Param::Text(&file.host),
                Param::Text(&file.path),
                Param::Text(&file.content_type),
                Param::Int(file.size_bytes),
                Param::Text(&file.digest),
                Param::Int(file.updated_at),
                Param::Blob(content),
            ],
        )
    }

    /// Returns whether the file existed.
    pub fn delete_domain_file(&mut self, host: &str, path: &str) -> Result<bool> {
        self.query_exists(
            "DELETE FROM carom.domain_files WHERE host = $1 AND path = $2 RETURNING 1",
            &[Param::Text(host), Param::Text(path)],
        )
    }

    pub(super) fn delete_all_domain_files(&mut self, host: &str) -> Result<()> {
        self.execute(
            "DELETE FROM carom.domain_files WHERE host = $1",
            &[Param::Text(host)],
        )
    }
}
