//! The spool: a FIFO queue, bounded in bytes, of batches not yet delivered. One spool has the
//! clicks for the database, and another the click events for their sink.
//!
//! Each node instance writes segment files into its own directory, which it keeps locked. Unlocked
//! directories are orphans of earlier instances and are uploaded first. If the disk rejects writes,
//! segments are buffered in memory, in the same queue.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use rustix::io::Errno;

use super::spool_segment::{Frame, decode_frames};
use crate::clicks::SpoolConfig;
use crate::clicks::batch::BatchReader;
use crate::metrics::Metrics;
use crate::model::LinkId;
use crate::store::generate_random_id;

/// A segment is uploaded in one transaction.
const MAX_SEGMENT_BYTES: u64 = 4 << 20;
const MAX_BYTES_IN_MEMORY: u64 = 64 << 20;
const READ_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const SEGMENT_EXTENSION: &str = "clicks";
/// Another node on the same data directory may exit at any time and leave orphaned segments.
const ORPHAN_SCAN_INTERVAL: Duration = Duration::from_secs(30);

pub(in crate::clicks) struct SpoolMetrics {
    /// What the spool contains, in log messages.
    item_name: &'static str,
    spooled: Counter,
    dropped: Counter,
    errors: Counter,
    waiting: Gauge,
    used_bytes: Gauge,
    capacity_bytes: Gauge,
}

impl SpoolMetrics {
    pub fn for_clicks(metrics: &Metrics) -> Self {
        Self {
            item_name: "click",
            spooled: metrics.clicks_spooled.clone(),
            dropped: metrics.clicks_dropped.clone(),
            errors: metrics.spool_errors.clone(),
            waiting: metrics.clicks_waiting.clone(),
            used_bytes: metrics.spool_bytes.clone(),
            capacity_bytes: metrics.spool_capacity_bytes.clone(),
        }
    }

    pub fn for_events(metrics: &Metrics) -> Self {
        Self {
            item_name: "click event",
            spooled: Counter::default(),
            dropped: metrics.click_events_dropped.clone(),
            waiting: metrics.click_events_waiting.clone(),
            used_bytes: metrics.click_event_spool_bytes.clone(),
            ..Self::for_clicks(metrics)
        }
    }
}

pub(in crate::clicks) struct Spool {
    root: PathBuf,
    /// The name prefix of this installation's directories.
    prefix: String,
    instance_id: i64,
    capacity_bytes: u64,
    metrics: SpoolMetrics,
    queue: Mutex<SegmentQueue>,
    queue_changed: Condvar,
}

#[derive(Default)]
struct SegmentQueue {
    segments: VecDeque<SpoolSegment>,
    /// The newest segment, while it may still grow and is on disk.
    open_file: Option<File>,
    /// The instance directories that this process has locked.
    locks: Vec<(PathBuf, File)>,
    last_sequence: i64,
    bytes: u64,
    bytes_in_memory: u64,
    is_disk_failing: bool,
    is_full: bool,
    is_closed: bool,
}

#[derive(Clone)]
struct SpoolSegment {
    instance_id: i64,
    storage: SegmentStorage,
    bytes: u64,
    clicks: u64,
}

#[derive(Clone)]
enum SegmentStorage {
    File(PathBuf),
    Memory(Vec<u8>),
}

impl Spool {
    pub fn open(config: &SpoolConfig, metrics: SpoolMetrics) -> Self {
        metrics.capacity_bytes.set(config.capacity_bytes as i64);
        Self {
            root: config.directory.clone(),
            prefix: format_directory_prefix(config),
            instance_id: generate_random_id(),
            capacity_bytes: config.capacity_bytes,
            metrics,
            queue: Mutex::default(),
            queue_changed: Condvar::new(),
        }
    }

    pub fn append_batch(&self, batch: &[u8], supplement: Option<&[u8]>, clicks: u64) {
        let queue = &mut *self.queue.lock();
        queue.last_sequence += 1;
        let sequence = queue.last_sequence;
        let mut frame = Frame {
            sequence,
            clicks,
            batch,
        }
        .encode();
        if let Some(supplement) = supplement {
            frame.extend(Frame::new_supplement(sequence, supplement).encode());
        }
        let bytes = frame.len() as u64;
        let is_stored =
            queue.bytes + bytes <= self.capacity_bytes && self.store_frame(queue, frame);
        if is_stored && let Some(newest) = queue.segments.back_mut() {
            newest.bytes += bytes;
            newest.clicks += clicks;
            self.update_usage(queue, bytes as i64, clicks as i64);
            self.metrics.spooled.inc_by(clicks);
        } else {
            self.metrics.dropped.inc_by(clicks);
            if !queue.is_full {
                tracing::error!(
                    clicks,
                    "the {0} spool is full: dropping {0}s until it has free capacity",
                    self.metrics.item_name
                );
            }
        }
        queue.is_full = !is_stored;
        self.queue_changed.notify_one();
    }

    /// Passes each segment's instance id and frames to `consume`, oldest first, and then removes the
    /// segment. Returns once the spool is closed and empty, or `consume` returns false.
    pub fn consume_segments(&self, mut consume: impl FnMut(i64, &[Frame]) -> bool) {
        let mut next_scan_at = Instant::now();
        loop {
            if next_scan_at <= Instant::now() {
                self.adopt_orphans();
                next_scan_at = Instant::now() + ORPHAN_SCAN_INTERVAL;
            }
            let was_closed = self.is_closed();
            let segment = match self.wait_for_oldest(ORPHAN_SCAN_INTERVAL) {
                Some(segment) => segment,
                None if was_closed => return,
                None => continue,
            };
            let bytes = self.read_segment(&segment);
            let (frames, damaged_bytes) = decode_frames(&bytes);
            if damaged_bytes > 0 {
                let clicks_read = frames.iter().map(|frame| frame.clicks).sum();
                self.report_corruption(&segment, damaged_bytes, clicks_read);
            }
            if !consume(segment.instance_id, &frames) {
                return;
            }
            self.remove_oldest();
        }
    }

    /// Seals and returns the oldest segment. Waits up to `timeout` for one, unless the spool is
    /// closed.
    fn wait_for_oldest(&self, timeout: Duration) -> Option<SpoolSegment> {
        let mut queue = self.queue.lock();
        self.queue_changed.wait_while_for(
            &mut queue,
            |queue| queue.segments.is_empty() && !queue.is_closed,
            timeout,
        );
        if queue.segments.len() == 1 {
            queue.open_file = None;
        }
        queue.segments.front().cloned()
    }

    /// Returns a segment's bytes. A read error is reported and yields no bytes.
    fn read_segment(&self, segment: &SpoolSegment) -> Vec<u8> {
        match &segment.storage {
            SegmentStorage::Memory(bytes) => bytes.clone(),
            SegmentStorage::File(path) => read_with_retry(path).unwrap_or_else(|error| {
                self.metrics.errors.inc();
                self.metrics.dropped.inc_by(segment.clicks);
                tracing::error!(
                    ?path,
                    clicks = segment.clicks,
                    "cannot read spooled {}s: {error}",
                    self.metrics.item_name
                );
                Vec::new()
            }),
        }
    }

    fn report_corruption(&self, segment: &SpoolSegment, bytes: usize, clicks_read: u64) {
        let clicks = segment.clicks.saturating_sub(clicks_read);
        self.metrics.errors.inc();
        self.metrics.dropped.inc_by(clicks);
        tracing::warn!(
            bytes,
            "skipping a damaged part of the {} spool",
            self.metrics.item_name
        );
    }

    /// Call this once the segment returned by [`Self::wait_for_oldest`] is delivered.
    fn remove_oldest(&self) {
        let queue = &mut *self.queue.lock();
        let Some(segment) = queue.segments.pop_front() else {
            return;
        };
        self.update_usage(queue, -(segment.bytes as i64), -(segment.clicks as i64));
        match segment.storage {
            // If removal fails, a later instance uploads the file again and it is dropped as a
            // duplicate.
            SegmentStorage::File(path) => drop(fs::remove_file(path)),
            SegmentStorage::Memory(_) => queue.bytes_in_memory -= segment.bytes,
        }
    }

    /// Enqueues the segments of instances that have exited.
    fn adopt_orphans(&self) {
        let Ok(entries) = fs::read_dir(&self.root) else {
            return;
        };
        for directory in entries.flatten().map(|entry| entry.path()) {
            let name = directory.file_name().and_then(|name| name.to_str());
            let instance_id = name
                .and_then(|name| i64::from_str_radix(name.strip_prefix(&self.prefix)?, 16).ok());
            if let Some(instance_id) =
                instance_id.filter(|&instance_id| instance_id != self.instance_id)
                && let Err(error) = self.adopt_directory(&directory, instance_id)
                && !matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::NotFound
                )
            {
                self.metrics.errors.inc();
                tracing::warn!(
                    ?directory,
                    "cannot read the {}s of an earlier instance: {error}",
                    self.metrics.item_name
                );
            }
        }
    }

    /// Signals that no more batches will be appended.
    pub fn close(&self) {
        self.queue.lock().is_closed = true;
        self.queue_changed.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.queue.lock().is_closed
    }

    /// Syncs the remaining segment files to disk at shutdown, and logs the pending and lost click
    /// counts. Lost clicks are added to the `clicks_dropped` metric.
    pub fn sync_on_shutdown(&self) {
        let queue = self.queue.lock();
        let (mut pending_clicks, mut lost_clicks) = (0, 0);
        for segment in &queue.segments {
            match &segment.storage {
                SegmentStorage::File(path)
                    if File::open(path).and_then(|file| file.sync_all()).is_ok() =>
                {
                    pending_clicks += segment.clicks;
                }
                _ => lost_clicks += segment.clicks,
            }
        }
        if pending_clicks > 0 {
            tracing::warn!(clicks = pending_clicks, spool = ?self.root, "{}s wait in the spool for the next start", self.metrics.item_name);
        }
        if lost_clicks > 0 {
            self.metrics.dropped.inc_by(lost_clicks);
            tracing::error!(
                clicks = lost_clicks,
                "{}s are lost: they could be neither delivered nor written to the disk",
                self.metrics.item_name
            );
        }
        for (directory, _) in &queue.locks {
            // Intentionally fails if segments remain in the directory.
            drop(fs::remove_dir(directory));
        }
    }

    /// Appends `frame` to the newest segment or to a new one. Returns false if neither disk nor
    /// memory can store it.
    fn store_frame(&self, queue: &mut SegmentQueue, frame: Vec<u8>) -> bool {
        let result = self.write_frame(queue, &frame);
        match (&result, queue.is_disk_failing) {
            (Err(error), false) => tracing::error!(
                spool = ?self.root,
                "cannot write to the {0} spool: {error}; {0}s wait in memory instead", self.metrics.item_name
            ),
            (Ok(()), true) => {
                tracing::info!("the {} spool can be written again", self.metrics.item_name)
            }
            _ => {}
        }
        queue.is_disk_failing = result.is_err();
        if result.is_ok() {
            return true;
        }
        self.metrics.errors.inc();
        if queue.bytes_in_memory + frame.len() as u64 > MAX_BYTES_IN_MEMORY {
            return false;
        }
        queue.bytes_in_memory += frame.len() as u64;
        queue.segments.push_back(SpoolSegment::new(
            self.instance_id,
            SegmentStorage::Memory(frame),
        ));
        true
    }

    fn write_frame(&self, queue: &mut SegmentQueue, frame: &[u8]) -> io::Result<()> {
        let newest_bytes = queue.segments.back().map_or(0, |newest| newest.bytes);
        if let Some(mut file) = queue.open_file.take() {
            // The segment is still queued, so its consumer is unavailable and the disk has the only
            // copy.
            if newest_bytes >= MAX_SEGMENT_BYTES {
                file.sync_data()?;
            } else {
                file.write_all(frame)
                    .inspect_err(|_| drop(file.set_len(newest_bytes)))?;
                queue.open_file = Some(file);
                return Ok(());
            }
        }
        let directory = self
            .root
            .join(format!("{}{:x}", self.prefix, self.instance_id));
        if !directory.exists() {
            // Lock the directory before renaming it, or another node could adopt it as an orphan.
            let temp_directory = self.root.join(format!("new-{:x}", self.instance_id));
            fs::create_dir_all(&temp_directory)?;
            let lock = lock_directory(&temp_directory)?;
            fs::rename(temp_directory, &directory)?;
            queue.locks.push((directory.clone(), lock));
        }
        let path = directory.join(format!("{:016}.{SEGMENT_EXTENSION}", queue.last_sequence));
        let mut file = File::create(&path)?;
        file.write_all(frame)
            .inspect_err(|_| drop(fs::remove_file(&path)))?;
        queue.open_file = Some(file);
        queue.segments.push_back(SpoolSegment::new(
            self.instance_id,
            SegmentStorage::File(path),
        ));
        Ok(())
    }

    fn adopt_directory(&self, directory: &Path, instance_id: i64) -> io::Result<()> {
        let lock = lock_directory(directory)?;
        let mut segments = Vec::new();
        for path in list_segment_files(directory)? {
            let bytes = fs::read(&path)?;
            let clicks = decode_frames(&bytes)
                .0
                .iter()
                .map(|frame| frame.clicks)
                .sum();
            segments.push(SpoolSegment {
                instance_id,
                storage: SegmentStorage::File(path),
                bytes: bytes.len() as u64,
                clicks,
            });
        }
        if segments.is_empty() {
            return fs::remove_dir(directory);
        }
        let queue = &mut *self.queue.lock();
        queue.locks.push((directory.to_owned(), lock));
        for segment in segments.into_iter().rev() {
            self.update_usage(queue, segment.bytes as i64, segment.clicks as i64);
            queue.segments.push_front(segment);
        }
        Ok(())
    }

    fn update_usage(&self, queue: &mut SegmentQueue, bytes_delta: i64, clicks_delta: i64) {
        queue.bytes = queue.bytes.saturating_add_signed(bytes_delta);
        self.metrics.used_bytes.set(queue.bytes as i64);
        self.metrics.waiting.inc_by(clicks_delta);
    }
}

/// Returns the highest link id that the installation's spooled batches refer to. Unreadable files are
/// skipped here, and reported when they are adopted.
pub fn find_max_spooled_id(config: &SpoolConfig) -> Option<LinkId> {
    let prefix = format_directory_prefix(config);
    let find_max_in_batch = |frame: &Frame| {
        let mut reader = BatchReader::new(frame.batch).ok()?;
        std::iter::from_fn(|| reader.next_entry().ok()?)
            .map(|entry| entry.link)
            .max()
    };
    (fs::read_dir(&config.directory).ok()?.flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .flat_map(|entry| list_segment_files(&entry.path()).unwrap_or_default())
        .filter_map(|path| {
            decode_frames(&fs::read(path).ok()?)
                .0
                .iter()
                .filter_map(find_max_in_batch)
                .max()
        })
        .max()
}

fn format_directory_prefix(config: &SpoolConfig) -> String {
    format!("{:x}-", config.installation_id)
}

/// Oldest first.
fn list_segment_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(directory)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == SEGMENT_EXTENSION)
    });
    paths.sort_unstable();
    Ok(paths)
}

impl SpoolSegment {
    fn new(instance_id: i64, storage: SegmentStorage) -> Self {
        Self {
            instance_id,
            storage,
            bytes: 0,
            clicks: 0,
        }
    }
}

/// Retries while file descriptors or memory are exhausted, since those errors do not indicate a bad
/// file.
fn read_with_retry(path: &Path) -> io::Result<Vec<u8>> {
    loop {
        let result = fs::read(path);
        match result.as_ref().err().and_then(Errno::from_io_error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => thread::sleep(READ_RETRY_INTERVAL),
            _ => return result,
        }
    }
}

fn lock_directory(directory: &Path) -> io::Result<File> {
    let file = File::open(directory)?;
    file.try_lock()?;
    Ok(file)
}
