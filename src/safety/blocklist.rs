//! The operator's blocklist and allowlist files, cached in memory and reloaded when they change.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::list_state::ListStateFile;
use super::{CanonicalUrl, list_parser};
use crate::metrics::Metrics;
use crate::model::Millis;
use crate::runtime::{self, threads};

/// A file is reloaded once its version is unchanged across two consecutive polls.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A shorter list is assumed to be maintained manually, and may legitimately lose most of its
/// entries in one edit.
const MIN_FEED_ENTRIES: usize = 100;

/// The blocklists and the allowlists of one process.
#[derive(Default)]
pub struct FilterLists {
    pub(super) blocklists: Vec<FilterList>,
    pub(super) allowlists: Vec<FilterList>,
}

pub(super) struct FilterList {
    /// Absolute. Lists with the same path on two nodes are treated as copies of one list.
    pub path: String,
    content: RwLock<ListContent>,
}

/// Entries are stored as 64-bit hashes. With two million entries, the false positive rate is one in
/// 10^13 lookups.
#[derive(Default, Serialize, Deserialize)]
struct ListContent {
    /// Secret, so that an attacker cannot craft an entry whose hash collides with another URL.
    seed: u64,
    hashes: HashSet<u64>,
    /// Entries of the previous file that remain in effect because the current file may be
    /// truncated.
    retained_hashes: HashSet<u64>,
    fingerprint: ListFingerprint,
    has_domains: bool,
    has_urls: bool,
    ends_in_newline: bool,
    version: FileVersion,
}

/// A summary of a file's ordered entries, sufficient to recognize the same content again.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct ListFingerprint {
    count: usize,
    checksum: u64,
    last_hash: u64,
}

impl ListFingerprint {
    fn from_hashes(hashes: &[u64]) -> Self {
        Self {
            count: hashes.len(),
            checksum: hashes
                .iter()
                .fold(0, |checksum, &hash| checksum.wrapping_add(hash)),
            last_hash: hashes.last().copied().unwrap_or_default(),
        }
    }
}

/// Differs after any write, rename or `touch`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct FileVersion {
    inode: u64,
    size_bytes: u64,
    ctime: (i64, i64),
}

impl FileVersion {
    fn from_metadata(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size_bytes: metadata.len(),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

impl FilterLists {
    /// Fails unless every file can be loaded.
    pub fn load(blocklists: &[PathBuf], allowlists: &[PathBuf]) -> Result<Self, String> {
        let load_lists = |flag: &str, paths: &[PathBuf]| -> Result<Vec<_>, _> {
            let load_list = |path: &PathBuf| {
                FilterList::load(path)
                    .map_err(|error| format!("{flag} {}: {error}", path.display()))
            };
            paths.iter().map(load_list).collect()
        };
        Ok(Self {
            blocklists: load_lists("--blocklist", blocklists)?,
            allowlists: load_lists("--allowlist", allowlists)?,
        })
    }

    /// Compares each file with the state saved in `data_directory`, and starts polling for changes.
    pub fn start_watching(self: Arc<Self>, data_directory: &Path, metrics: Metrics) {
        let mut watchers: Vec<_> = self
            .iter_lists()
            .map(|list| ListWatcher::new(list, data_directory))
            .collect();
        if watchers.is_empty() {
            return;
        }
        runtime::spawn_periodic(threads::BLOCKLIST_RELOADER, POLL_INTERVAL, move || {
            for (list, watcher) in self.iter_lists().zip(&mut watchers) {
                watcher.poll_file(list);
            }
            let stale_count = watchers.iter().filter(|watcher| watcher.is_stale).count();
            metrics.lists_stale.set(stale_count as i64);
            let entry_count: usize = self.blocklists.iter().map(FilterList::len).sum();
            metrics.blocklist_entries.set(entry_count as i64);
        });
    }

    fn iter_lists(&self) -> impl Iterator<Item = &FilterList> {
        self.blocklists.iter().chain(&self.allowlists)
    }
}

impl FilterList {
    fn load(path: &Path) -> Result<Self, String> {
        let path = std::path::absolute(path).map_err(|error| error.to_string())?;
        let list = Self {
            path: path.to_str().ok_or("the path is not UTF-8")?.to_owned(),
            content: RwLock::default(),
        };
        let empty_content = ListContent {
            seed: fastrand::u64(..),
            ..ListContent::default()
        };
        list.replace_content(list.read_content(&empty_content)?.0);
        Ok(list)
    }

    /// Returns the file name without its directory, which is irrelevant to a link's owner.
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn changed_at(&self) -> Millis {
        let (seconds, nanoseconds) = self.content.read().version.ctime;
        seconds * 1000 + nanoseconds / 1_000_000
    }

    /// A zero-byte file may be the result of a download that failed before startup.
    pub fn is_file_empty(&self) -> bool {
        self.content.read().version.size_bytes == 0
    }

    pub fn matches_url(&self, url: &CanonicalUrl) -> bool {
        let content = self.content.read();
        let contains_entry = |entry: &[u8]| {
            let hash = xxh3_64_with_seed(entry, content.seed);
            content.hashes.contains(&hash) || content.retained_hashes.contains(&hash)
        };
        content.has_domains
            && url
                .domain_suffixes()
                .any(|domain| contains_entry(domain.as_bytes()))
            || content.has_urls && url.url_prefixes().any(contains_entry)
    }

    fn len(&self) -> usize {
        let content = self.content.read();
        content.hashes.len() + content.retained_hashes.len()
    }

    fn read_file_version(&self) -> Option<FileVersion> {
        fs::metadata(&self.path)
            .ok()
            .map(|metadata| FileVersion::from_metadata(&metadata))
    }

    /// Parses the file. Also returns whether it starts with the entries of `previous`.
    fn read_content(&self, previous: &ListContent) -> Result<(ListContent, bool), String> {
        let file = File::open(&self.path).map_err(|error| error.to_string())?;
        let read_version = || {
            file.metadata()
                .map(|metadata| FileVersion::from_metadata(&metadata))
        };
        let initial_version = read_version().map_err(|error| error.to_string())?;
        // Building the set afterwards avoids rehashing, and lets its CPU cache misses overlap.
        let (mut hashes, mut url_count) = (Vec::new(), 0);
        let summary = list_parser::parse_list(&file, |entry| {
            hashes.push(xxh3_64_with_seed(entry, previous.seed));
            url_count += usize::from(entry.contains(&b'/'));
        });
        if read_version().ok() != Some(initial_version) {
            return Err("it is still being written".into());
        }
        let summary = summary.map_err(|error| error.to_string())?;
        if let Some(skipped) = summary.skipped {
            tracing::warn!(list = self.path, "skipped part of a list: {skipped}");
        }
        let extends_previous = hashes
            .get(..previous.fingerprint.count)
            .map(ListFingerprint::from_hashes)
            == Some(previous.fingerprint);
        let content = ListContent {
            seed: previous.seed,
            retained_hashes: HashSet::default(),
            fingerprint: ListFingerprint::from_hashes(&hashes),
            has_domains: url_count < hashes.len(),
            has_urls: url_count > 0,
            hashes: hashes.into_iter().collect(),
            ends_in_newline: summary.ends_in_newline,
            version: initial_version,
        };
        Ok((content, extends_previous))
    }

    fn replace_content(&self, content: ListContent) {
        let (entry_count, retained_count) = (content.hashes.len(), content.retained_hashes.len());
        // The previous content is freed after the lock is released.
        let _previous = std::mem::replace(&mut *self.content.write(), content);
        match entry_count {
            0 => tracing::warn!(list = self.path, "loaded a list that has no entries"),
            _ if retained_count > 0 => tracing::warn!(
                list = self.path,
                entries = entry_count,
                "loaded a list that is missing its previous last entries, so it may be half-written: the \
                 {retained_count} entries that it lost stay in force until its next version; if it is \
                 complete, touch it"
            ),
            _ => tracing::info!(list = self.path, entries = entry_count, "loaded a list"),
        }
    }
}

/// The state of a list's file between polls. A missing file has no version.
struct ListWatcher {
    observed_version: Option<FileVersion>,
    attempted_version: Option<FileVersion>,
    /// The fingerprint of the file that was last rejected as truncated.
    rejected_fingerprint: Option<ListFingerprint>,
    /// The hash of the last entry in the version that preceded the possibly truncated file.
    missing_last_hash: u64,
    is_stale: bool,
    state_file: ListStateFile,
}

impl ListWatcher {
    /// If an earlier process saved the list's state, resumes from it and checks the current file.
    fn new(list: &FilterList, data_directory: &Path) -> Self {
        let version = list.content.read().version;
        let mut watcher = Self {
            observed_version: Some(version),
            attempted_version: Some(version),
            rejected_fingerprint: None,
            missing_last_hash: 0,
            is_stale: false,
            state_file: ListStateFile::new(data_directory, &list.path),
        };
        match watcher.state_file.load_state::<(ListContent, u64)>() {
            Some((saved, missing_last_hash))
                if saved.version != version || !saved.retained_hashes.is_empty() =>
            {
                watcher.attempted_version = Some(saved.version);
                watcher.missing_last_hash = missing_last_hash;
                *list.content.write() = saved;
                watcher.poll_file(list);
            }
            _ => watcher.save_state(list),
        }
        watcher
    }

    fn save_state(&self, list: &FilterList) {
        self.state_file
            .save_state(&(&*list.content.read(), self.missing_last_hash));
    }

    fn poll_file(&mut self, list: &FilterList) {
        let version = list.read_file_version();
        if std::mem::replace(&mut self.observed_version, version) != version
            || self.attempted_version == version
        {
            return;
        }
        self.attempted_version = version;
        // Only this thread writes, so holding the read lock blocks no other thread.
        let previous = list.content.read();
        let content = list
            .read_content(&previous)
            .and_then(|(mut current, extends_previous)| {
                if !self.is_confirmed(&previous, &current)? {
                    self.retain_missing_entries(&previous, &mut current, extends_previous);
                }
                Ok(current)
            });
        drop(previous);
        self.is_stale = content.is_err();
        match content {
            Ok(content) => {
                list.replace_content(content);
                self.save_state(list);
            }
            Err(cause) => tracing::error!(list = list.path, "the old list stays in force: {cause}"),
        }
    }

    /// A truncated download is a valid list, and its missing entries would be unblocked. A file
    /// that is very likely truncated is rejected, and accepted as intentional if the same content
    /// appears a second time.
    fn is_confirmed(
        &mut self,
        previous: &ListContent,
        current: &ListContent,
    ) -> Result<bool, String> {
        let (previous_count, current_count) = (previous.hashes.len(), current.hashes.len());
        let is_feed = previous_count >= MIN_FEED_ENTRIES;
        let is_empty = current.version.size_bytes == 0;
        let rejected_fingerprint = self.rejected_fingerprint.take();
        let symptom = if current_count < previous_count && is_empty {
            "is empty"
        } else if previous.ends_in_newline
            && !current.ends_in_newline
            && (is_feed || current_count <= previous_count)
        {
            "ends in the middle of a line"
        } else if is_feed && 3 * current_count < 2 * previous_count {
            "has lost over a third of its entries"
        } else {
            return Ok(current.fingerprint == previous.fingerprint);
        };
        // Every failed download leaves the same empty file, so repetition does not confirm it.
        if rejected_fingerprint == Some(current.fingerprint) && !is_empty {
            return Ok(true);
        }
        self.rejected_fingerprint = Some(current.fingerprint);
        let suggestion = match is_empty {
            true => "leave a comment in it",
            false => "touch it",
        };
        Err(format!(
            "the new one {symptom}, so it may be half-written ({current_count} entries after {previous_count}); \
             if it is complete, {suggestion}"
        ))
    }

    /// A file truncated near its end is indistinguishable from a list that has dropped its oldest
    /// entries, and rejecting it would also reject all new entries. So additions apply immediately,
    /// and removals apply only with the next file that is not a longer or shorter copy of the same
    /// download.
    fn retain_missing_entries(
        &mut self,
        previous: &ListContent,
        current: &mut ListContent,
        extends_previous: bool,
    ) {
        let is_truncated = previous.hashes.len() >= MIN_FEED_ENTRIES
            && !current.hashes.contains(&previous.fingerprint.last_hash)
            && (current.hashes.len() < previous.hashes.len()
                || previous.hashes.contains(&current.fingerprint.last_hash));
        let is_same_download = || extends_previous || current.hashes.is_subset(&previous.hashes);
        if !previous.retained_hashes.is_empty()
            && !current.hashes.contains(&self.missing_last_hash)
            && is_same_download()
        {
            current
                .retained_hashes
                .extend(previous.retained_hashes.difference(&current.hashes));
        }
        if is_truncated {
            if current.retained_hashes.is_empty() {
                self.missing_last_hash = previous.fingerprint.last_hash;
            }
            current
                .retained_hashes
                .extend(previous.hashes.difference(&current.hashes));
        }
        if !current.retained_hashes.is_empty() {
            current.has_domains |= previous.has_domains;
            current.has_urls |= previous.has_urls;
        }
    }
}
