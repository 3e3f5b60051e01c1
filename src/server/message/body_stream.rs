//! The remainder of a response body that is too large to buffer. Reading a chunk may block, so an
//! event loop must not do it.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

type ChunkIterator = dyn Iterator<Item = Result<Vec<u8>, String>> + Send;

/// Clones share one iterator behind a mutex.
#[derive(Clone)]
pub struct BodyStream {
    source: Arc<Mutex<ChunkIterator>>,
    /// Streams with different keys take turns in producing chunks.
    pub queue_key: Arc<str>,
}

impl BodyStream {
    pub fn new<E: fmt::Display>(
        queue_key: &str,
        source: impl Iterator<Item = Result<Vec<u8>, E>> + Send + 'static,
    ) -> Self {
        let source = source.map(|chunk| chunk.map_err(|error| error.to_string()));
        Self {
            source: Arc::new(Mutex::new(source)),
            queue_key: queue_key.into(),
        }
    }

    /// Returns an empty chunk only at the end of the stream.
    pub fn next_chunk(&self) -> Result<Vec<u8>, String> {
        let mut source = self.source.lock();
        let chunk = std::iter::from_fn(|| source.next())
            .find(|chunk| !chunk.as_ref().is_ok_and(Vec::is_empty));
        chunk.unwrap_or(Ok(Vec::new()))
    }
}

impl fmt::Debug for BodyStream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("BodyStream")
    }
}

impl PartialEq for BodyStream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source)
    }
}

impl Eq for BodyStream {}
