//! The static files of a domain: `robots.txt`, `favicon.ico` and `.well-known/*`.
//!
//! Every node keeps all files in memory, so their number and total size are limited. Every valid
//! path is a reserved path, so a file never shadows a link of another owner than `admin`.

use jiff::Timestamp;
use mime::Mime;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use xxhash_rust::xxh3::xxh3_128;

use super::domains::find_domain;
use super::{CoreComponents, Error, Result, require_role, run_admin_transaction, to_timestamp};
use crate::auth::Principal;
use crate::model::{Role, now_ms};
use crate::service::audit::write_admin_entry;
use crate::store::{DbConnection, FileMetadata};

pub const MAX_DOMAIN_FILE_BYTES: usize = 256 << 10;
const MAX_FILES_PER_DOMAIN: usize = 32;
/// For the files of all domains together.
const MAX_TOTAL_BYTES: i64 = 32 << 20;
const MAX_PATH_BYTES: usize = 255;
const MAX_CONTENT_TYPE_BYTES: usize = 255;

/// Path suffixes and their default content types.
const DEFAULT_CONTENT_TYPES: [(&str, &str); 4] = [
    (".txt", "text/plain; charset=utf-8"),
    (".ico", "image/x-icon"),
    (".json", "application/json"),
    ("/apple-app-site-association", "application/json"),
];

pub struct NewDomainFile<'a> {
    /// With or without a leading slash.
    pub path: &'a str,
    /// If `None`, it is derived from `path`.
    pub content_type: Option<&'a str>,
    pub content: &'a [u8],
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DomainFileView {
    /// Without a leading slash.
    #[schema(example = ".well-known/assetlinks.json")]
    pub path: String,
    pub content_type: String,
    pub size_bytes: i64,
    #[schema(value_type = String, format = DateTime)]
    pub updated_at: Timestamp,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct DomainFileList {
    pub files: Vec<DomainFileView>,
}

pub struct DomainFileService {
    core: CoreComponents,
}

impl DomainFileService {
    pub(super) fn new(core: &CoreComponents) -> Self {
        Self { core: core.clone() }
    }

    /// Lists the files of `host`, ordered by path.
    pub fn list_files(&self, principal: &Principal, host: &str) -> Result<DomainFileList> {
        require_role(principal, Role::Admin)?;
        let (domains, files) =
            (self.core).read(|db| Ok((db.list_domains()?, db.list_domain_files()?)))?;
        let host = find_domain(domains, host)?.host;
        let files = files.into_iter().filter(|file| file.host == host);
        Ok(DomainFileList {
            files: files.map(DomainFileView::from_metadata).collect(),
        })
    }

    /// Adds a file, or replaces the one at the same path.
    pub fn put_file(
        &self,
        principal: &Principal,
        host: &str,
        file: &NewDomainFile,
    ) -> Result<DomainFileView> {
        self.update_files(principal, host, |db, host| {
            let metadata = validate_file(host, file)?;
            check_limits(db.list_domain_files()?, &metadata)?;
            let (old, subject) = (
                find_file(db, host, &metadata.path)?,
                format!("{host}/{}", metadata.path),
            );
            db.replace_domain_file(&metadata, file.content)?;
            let new = DomainFileView::from_metadata(metadata);
            write_admin_entry(db, principal, "file.set", &subject, old, &new)?;
            Ok(new)
        })
    }

    pub fn remove_file(&self, principal: &Principal, host: &str, path: &str) -> Result<()> {
        self.update_files(principal, host, |db, host| {
            let old = match validate_path(path) {
                Ok(path) => find_file(db, host, path)?,
                Err(_) => None,
            };
            let old = old.ok_or(Error::ResourceNotFound("file"))?;
            db.delete_domain_file(host, &old.path)?;
            write_admin_entry(
                db,
                principal,
                "file.remove",
                &format!("{host}/{}", old.path),
                &old,
                (),
            )
        })
    }

    /// Calls `operation` with the normalized `host`, which stays registered until the commit.
    fn update_files<T>(
        &self,
        principal: &Principal,
        host: &str,
        operation: impl Fn(&mut DbConnection, &str) -> Result<T>,
    ) -> Result<T> {
        let run_operation = |db: &mut DbConnection| {
            let domain = find_domain(db.list_domains()?, host)?;
            operation(db, &domain.host)
        };
        let (store, follower) = (&self.core.store, &self.core.follower);
        run_admin_transaction(store, follower, principal, run_operation, |db| {
            db.log_domain_change()
        })
    }
}

fn find_file(db: &mut DbConnection, host: &str, path: &str) -> Result<Option<DomainFileView>> {
    let mut files = db.list_domain_files()?.into_iter();
    Ok(files
        .find(|file| file.host == host && file.path == path)
        .map(DomainFileView::from_metadata))
}

impl DomainFileView {
    fn from_metadata(file: FileMetadata) -> Self {
        Self {
            path: file.path,
            content_type: file.content_type,
            size_bytes: file.size_bytes,
            updated_at: to_timestamp(file.updated_at),
        }
    }
}

fn validate_file(host: &str, file: &NewDomainFile) -> Result<FileMetadata> {
    let path = validate_path(file.path)?;
    let content_type = resolve_content_type(path, file.content_type)?;
    if file.content.len() > MAX_DOMAIN_FILE_BYTES {
        let reason = format!("must be at most {} KiB", MAX_DOMAIN_FILE_BYTES >> 10);
        return Err(Error::invalid_field("file", reason));
    }
    let digest = xxh3_128(&[content_type.as_bytes(), b"\n", file.content].concat());
    Ok(FileMetadata {
        host: host.to_owned(),
        path: path.to_owned(),
        content_type: content_type.to_owned(),
        size_bytes: file.content.len() as i64,
        digest: format!("{digest:032x}"),
        updated_at: now_ms(),
    })
}

/// Returns `path` without its leading slash. A valid path needs no percent-encoding, so a request's
/// path is compared with it byte by byte.
fn validate_path(path: &str) -> Result<&str> {
    let is_valid_segment = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && (segment.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte))
    };
    let path = path.strip_prefix('/').unwrap_or(path);
    let reason = match path.strip_prefix(".well-known/") {
        None if matches!(path, "robots.txt" | "favicon.ico") => return Ok(path),
        None => "must be robots.txt or favicon.ico, or start with .well-known/".to_owned(),
        Some(_) if path.len() > MAX_PATH_BYTES => format!("must be at most {MAX_PATH_BYTES} bytes"),
        Some(name) if name.split('/').all(is_valid_segment) => return Ok(path),
        Some(_) => {
            "must have segments of ASCII letters, digits and -._~, other than . and ..".to_owned()
        }
    };
    Err(Error::invalid_field("path", reason))
}

fn resolve_content_type<'a>(path: &str, content_type: Option<&'a str>) -> Result<&'a str> {
    let is_valid = |text: &str| {
        let is_concrete = |mime: Mime| !matches!(mime.subtype().as_str(), "" | "*");
        text.len() <= MAX_CONTENT_TYPE_BYTES
            && text.is_ascii()
            && text.parse().is_ok_and(is_concrete)
    };
    let default_entry = (DEFAULT_CONTENT_TYPES.iter()).find(|(suffix, _)| path.ends_with(suffix));
    let reason = match (content_type, default_entry) {
        // Generated clients send this type for every file.
        (None | Some("application/octet-stream"), Some((_, content_type))) => {
            return Ok(content_type);
        }
        (Some(content_type), _) if is_valid(content_type) => return Ok(content_type),
        (Some(_), _) => "must be a media type, such as application/json",
        (None, None) => "is required, because this path has no default",
    };
    Err(Error::invalid_field("contentType", reason))
}

fn check_limits(mut files: Vec<FileMetadata>, new_file: &FileMetadata) -> Result<()> {
    files.retain(|file| (&file.host, &file.path) != (&new_file.host, &new_file.path));
    let file_count = files
        .iter()
        .filter(|file| file.host == new_file.host)
        .count();
    let stored_bytes: i64 = files.iter().map(|file| file.size_bytes).sum();
    let limit = if file_count >= MAX_FILES_PER_DOMAIN {
        format!("a domain can have at most {MAX_FILES_PER_DOMAIN} files")
    } else if stored_bytes + new_file.size_bytes > MAX_TOTAL_BYTES {
        format!(
            "the files of all domains can total at most {} MiB",
            MAX_TOTAL_BYTES >> 20
        )
    } else {
        return Ok(());
    };
    Err(Error::Conflict(limit + ": remove one first"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn total_size_limit_spans_domains_and_excludes_replaced_file() {
        let build_file = |host: &str, size_bytes| {
            let file = NewDomainFile {
                path: "robots.txt",
                content_type: None,
                content: b"",
            };
            FileMetadata {
                size_bytes,
                ..validate_file(host, &file).unwrap()
            }
        };
        let files = vec![build_file("a.example", MAX_TOTAL_BYTES - 1)];
        assert!(check_limits(files.clone(), &build_file("b.example", 1)).is_ok());
        assert!(check_limits(files.clone(), &build_file("b.example", 2)).is_err());
        assert!(check_limits(files, &build_file("a.example", 2)).is_ok());
    }
}
