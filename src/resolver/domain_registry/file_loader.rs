//! Loads the static files of domains, each as a prebuilt response.

use std::sync::Arc;

use foldhash::HashMap;

use crate::server::message::Response;
use crate::store::{self, QueryTimeout, Store};

/// The dashboard may share the domain's origin. `sandbox` gives an HTML or SVG file an opaque origin
/// and disables its scripts and forms.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; sandbox";
const CACHE_CONTROL: &str = "public, max-age=300";

/// The response for each request path of one domain.
pub type DomainFiles = HashMap<Box<str>, Arc<Response>>;

#[derive(Default)]
pub(super) struct LoadedFiles {
    /// Has no entry for a domain without files.
    pub by_host: HashMap<String, Arc<DomainFiles>>,
    /// Identical files share a response.
    by_digest: HashMap<String, Arc<Response>>,
}

impl LoadedFiles {
    /// Returns the files that are stored now, reading only the content that `self` lacks.
    pub fn load_current(&self, store: &Store) -> store::Result<Self> {
        let mut by_digest = HashMap::<String, Arc<Response>>::default();
        let mut by_host = HashMap::<String, DomainFiles>::default();
        for file in store.read(QueryTimeout::Interactive, |db| db.list_domain_files())? {
            let response = match (self.by_digest.get(&file.digest)).or(by_digest.get(&file.digest))
            {
                Some(response) => Arc::clone(response),
                None => {
                    match store.read(QueryTimeout::Interactive, |db| db.read_domain_file(&file))? {
                        Some(content) => Arc::new(build_response(&file.content_type, content)),
                        // A replaced file must not be absent in the meantime, so start over.
                        None => return self.load_current(store),
                    }
                }
            };
            by_digest.insert(file.digest, Arc::clone(&response));
            (by_host.entry(file.host).or_default())
                .insert(format!("/{}", file.path).into(), response);
        }
        let by_host = (by_host.into_iter()).map(|(host, files)| (host, Arc::new(files)));
        Ok(Self {
            by_host: by_host.collect(),
            by_digest,
        })
    }
}

fn build_response(content_type: &str, content: Vec<u8>) -> Response {
    Response::new(200)
        .header("Cache-Control", CACHE_CONTROL)
        .header("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        .header("X-Content-Type-Options", "nosniff")
        .body(content_type, content)
}
