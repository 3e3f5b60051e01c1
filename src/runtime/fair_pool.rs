//! A worker pool with fair queueing: each key has its own queue, and the queues are served
//! round-robin.
//!
//! One key can occupy neither every thread nor the whole queue. When the whole queue is full, the
//! key with the most queued jobs loses its newest one.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::spawn_named;

/// The configuration of a [`FairPool`].
#[derive(Clone, Copy)]
pub struct FairPoolConfig {
    pub name: &'static str,
    pub thread_count: usize,
    pub max_batch_jobs: usize,
    pub max_running_jobs_per_key: usize,
    pub max_queued_jobs_per_key: usize,
    pub max_queued_jobs: usize,
}

/// The threads exit once the pool is dropped and its queues are empty.
pub struct FairPool<K, T>(Arc<Shared<K, T>>);

struct Shared<K, T> {
    config: FairPoolConfig,
    queues: Mutex<Queues<K, T>>,
    job_available: Condvar,
}

struct Queues<K, T> {
    /// The keys that have a queued or running job.
    by_key: HashMap<K, KeyQueue<T>>,
    /// The keys that have a queued job, in the order in which they are served.
    waiting_keys: VecDeque<K>,
    queued_count: usize,
    is_closed: bool,
}

struct KeyQueue<T> {
    jobs: VecDeque<T>,
    running_count: usize,
}

impl<K: Clone + Eq + Hash + Send + 'static, T: Send + 'static> FairPool<K, T> {
    /// Each thread calls a clone of `process_batch`.
    pub fn start(
        config: FairPoolConfig,
        process_batch: impl Fn(Vec<T>) + Clone + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            config,
            queues: Mutex::new(Queues::new()),
            job_available: Condvar::new(),
        });
        for _ in 0..config.thread_count {
            let (shared, process_batch) = (Arc::clone(&shared), process_batch.clone());
            spawn_named(config.name, move || {
                let mut running_keys = Vec::new();
                while let Some(jobs) = shared.wait_for_batch(&mut running_keys) {
                    process_batch(jobs);
                }
            });
        }
        Self(shared)
    }

    /// Never waits for a worker. Returns the jobs that were rejected because their key exceeds its
    /// share, which may include jobs queued earlier. If the queue is full and no key exceeds its
    /// share, the job is dropped.
    #[must_use]
    pub fn try_submit(&self, jobs: impl IntoIterator<Item = (K, T)>) -> Vec<T> {
        let mut queues = self.0.queues.lock();
        let rejected_jobs = (jobs.into_iter())
            .filter_map(|(key, job)| queues.push_job(&self.0.config, key, job))
            .collect();
        drop(queues);
        self.0.job_available.notify_one();
        rejected_jobs
    }
}

impl<K, T> Drop for FairPool<K, T> {
    fn drop(&mut self) {
        self.0.queues.lock().is_closed = true;
        self.0.job_available.notify_all();
    }
}

impl<K: Clone + Eq + Hash, T> Shared<K, T> {
    /// Finishes the jobs of `running_keys`, and replaces those keys with the next batch's.
    fn wait_for_batch(&self, running_keys: &mut Vec<K>) -> Option<Vec<T>> {
        let mut queues = self.queues.lock();
        (running_keys.drain(..)).for_each(|key| queues.finish_job(&key));
        let mut jobs = Vec::new();
        loop {
            while jobs.len() < self.config.max_batch_jobs
                && let Some((key, job)) = queues.pop_job(&self.config)
            {
                running_keys.push(key);
                jobs.push(job);
            }
            if !jobs.is_empty() {
                if queues.queued_count > 0 {
                    self.job_available.notify_one();
                }
                return Some(jobs);
            }
            if queues.is_closed {
                return None;
            }
            self.job_available.wait(&mut queues);
        }
    }
}

impl<K: Clone + Eq + Hash, T> Queues<K, T> {
    fn new() -> Self {
        Self {
            by_key: HashMap::new(),
            waiting_keys: VecDeque::new(),
            queued_count: 0,
            is_closed: false,
        }
    }

    /// Returns the rejected job, if any.
    fn push_job(&mut self, config: &FairPoolConfig, key: K, job: T) -> Option<T> {
        let queue_length = self.by_key.get(&key).map_or(0, |queue| queue.jobs.len());
        if queue_length >= config.max_queued_jobs_per_key {
            return Some(job);
        }
        let mut evicted_job = None;
        if self.queued_count < config.max_queued_jobs {
            self.queued_count += 1;
        } else {
            let longest_queue = (self.by_key.values_mut())
                .max_by_key(|queue| queue.jobs.len())
                .filter(|queue| queue.jobs.len() > queue_length + 1);
            let Some(longest_queue) = longest_queue else {
                return (queue_length > 0).then_some(job);
            };
            evicted_job = longest_queue.jobs.pop_back();
        }
        if queue_length == 0 {
            self.waiting_keys.push_back(key.clone());
        }
        let queue = self.by_key.entry(key).or_insert_with(|| KeyQueue {
            jobs: VecDeque::new(),
            running_count: 0,
        });
        queue.jobs.push_back(job);
        evicted_job
    }

    fn pop_job(&mut self, config: &FairPoolConfig) -> Option<(K, T)> {
        let index = (self.waiting_keys.iter())
            .position(|key| self.by_key[key].running_count < config.max_running_jobs_per_key)?;
        let key = self.waiting_keys.remove(index)?;
        let queue = self.by_key.get_mut(&key)?;
        let job = queue.jobs.pop_front()?;
        queue.running_count += 1;
        self.queued_count -= 1;
        if !queue.jobs.is_empty() {
            self.waiting_keys.push_back(key.clone());
        }
        Some((key, job))
    }

    fn finish_job(&mut self, key: &K) {
        if let Some(queue) = self.by_key.get_mut(key) {
            queue.running_count -= 1;
            if queue.running_count == 0 && queue.jobs.is_empty() {
                self.by_key.remove(key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: FairPoolConfig = FairPoolConfig {
        name: "test",
        thread_count: 3,
        max_batch_jobs: 1,
        max_running_jobs_per_key: 2,
        max_queued_jobs_per_key: 3,
        max_queued_jobs: 5,
    };

    /// A job's key is its first character. Returns the rejected jobs.
    fn push_jobs(queues: &mut Queues<u8, &'static str>, jobs: &'static str) -> Vec<&'static str> {
        (jobs.split(' '))
            .filter_map(|job| queues.push_job(&CONFIG, job.as_bytes()[0], job))
            .collect()
    }

    fn pop_jobs(queues: &mut Queues<u8, &'static str>) -> Vec<&'static str> {
        std::iter::from_fn(|| Some(queues.pop_job(&CONFIG)?.1)).collect()
    }

    #[test]
    fn keys_are_served_round_robin_within_their_limits() {
        let mut queues = Queues::new();
        assert_eq!(push_jobs(&mut queues, "a1 a2 a3 a4 b1 b2"), ["a4"]);
        assert_eq!(pop_jobs(&mut queues), ["a1", "b1", "a2", "b2"]);
        queues.finish_job(&b'a');
        assert_eq!(pop_jobs(&mut queues), ["a3"]);
        b"aabb".iter().for_each(|key| queues.finish_job(key));
        assert!(queues.by_key.is_empty());
    }

    #[test]
    fn full_queue_evicts_from_longest_key_queue() {
        let mut queues = Queues::new();
        assert_eq!(push_jobs(&mut queues, "a1 a2 a3 b1 b2 c1 c2"), ["a3", "c2"]);
        assert_eq!(pop_jobs(&mut queues), ["a1", "b1", "c1", "a2", "b2"]);
    }
}
