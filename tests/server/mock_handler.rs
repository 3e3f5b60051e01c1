//! A mock handler whose behavior is selected by the request path. The test thread acts as the
//! worker threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use carom::metrics::ResponseSource;
use carom::server::message::{Request, Response};
use carom::server::{
    Handled, Handler, ListenerKind, RequestContext, Responder, Resumer, WakeupBatch,
};
use crossbeam::channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;

/// Only a failing test reaches this timeout.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
pub const SMALL_BODY_BYTES: usize = 16;

#[derive(Clone)]
pub struct MockHandler {
    resumers: (
        Sender<Resumer<&'static str>>,
        Receiver<Resumer<&'static str>>,
    ),
    responders: (Sender<Responder>, Receiver<Responder>),
    pub stats: Arc<HandlerStats>,
}

#[derive(Default)]
pub struct HandlerStats {
    pub responses: Mutex<Vec<(ResponseSource, u16, Duration)>>,
    pub request_count: AtomicUsize,
    pub iteration_count: AtomicUsize,
    pub tick_count: AtomicUsize,
}

impl MockHandler {
    pub fn new() -> Self {
        Self {
            resumers: unbounded(),
            responders: unbounded(),
            stats: Arc::default(),
        }
    }

    pub fn take_resumer(&self) -> Resumer<&'static str> {
        self.resumers.1.recv_timeout(TEST_TIMEOUT).unwrap()
    }

    pub fn resume_request(&self, value: &'static str) {
        self.take_resumer()
            .resume_request(value, &mut WakeupBatch::default());
    }

    pub fn try_resume_request(&self, value: &'static str) -> bool {
        let resume =
            |resumer: Resumer<_>| resumer.resume_request(value, &mut WakeupBatch::default());
        self.resumers.1.try_recv().map(resume).is_ok()
    }

    pub fn take_responder(&self) -> Responder {
        self.responders.1.recv_timeout(TEST_TIMEOUT).unwrap()
    }

    pub fn get_reported_responses(&self) -> Vec<(ResponseSource, u16)> {
        self.stats
            .responses
            .lock()
            .iter()
            .map(|&(source, status, _)| (source, status))
            .collect()
    }
}

pub fn make_text_response(body: impl Into<Vec<u8>>) -> Response {
    Response::new(200).body("text/plain", body.into())
}

impl Handler for MockHandler {
    type ResumeValue = &'static str;

    fn handle_request(
        &mut self,
        request: &Request,
        mut context: RequestContext<'_, Self::ResumeValue>,
    ) -> Handled {
        self.stats.request_count.fetch_add(1, SeqCst);
        let query = request.query.unwrap_or_default();
        let timeout = query.parse().map_or(TEST_TIMEOUT, Duration::from_millis);
        let body = String::from_utf8_lossy(request.body);
        let response = match (request.path, context.take_resume_value()) {
            ("/hit", _) => {
                let headers = b"Cache-Control: no-store\r\n";
                return context.write_redirect(ResponseSource::Lru, 302, query.as_bytes(), headers);
            }
            ("/miss", None | Some("again")) => {
                let (resumer, handled) = context.suspend_request(timeout);
                self.resumers.0.send(resumer).unwrap();
                return handled;
            }
            ("/miss", Some("describe")) => {
                let values: Vec<_> = request
                    .header_values("a")
                    .map(String::from_utf8_lossy)
                    .collect();
                let parts = [
                    request.host.unwrap_or_default(),
                    request.user_agent,
                    request.referrer,
                ];
                make_text_response(format!(
                    "{query} {values:?} {:?}",
                    parts.map(String::from_utf8_lossy)
                ))
            }
            ("/miss", Some(value)) => {
                return context.write_response(
                    ResponseSource::Database,
                    &make_text_response(format!("{value}{body}")),
                );
            }
            ("/defer", _) => {
                let (responder, handled) = context.defer_response(ResponseSource::Api, timeout);
                self.responders.0.send(responder).unwrap();
                return handled;
            }
            ("/dropped", _) => return context.suspend_request(timeout).1,
            ("/body" | "/small", _) => make_text_response(request.body),
            ("/bytes", _) => make_text_response(generate_pattern(query.parse().unwrap())),
            ("/client", _) => make_text_response(context.client_ip(request).to_string()),
            ("/port", _) => make_text_response(format!("{:?}", context.listener_kind())),
            ("/now", _) => make_text_response(context.now_ms().to_string()),
            ("/header", _) => {
                make_text_response(request.header_values(query).collect::<Vec<_>>().join(&b'|'))
            }
            ("/thread", _) => make_text_response(format!("{:?}", std::thread::current().id())),
            ("/empty", _) => Response::new(204),
            ("/inject", _) => Response::new(200).header("Note", "a\r\nSet-Cookie: b"),
            (path, _) => {
                let host = String::from_utf8_lossy(request.host.unwrap_or(b"-"));
                let user_agent = String::from_utf8_lossy(request.user_agent);
                make_text_response(format!(
                    "{:?} {host} {path} {:?} {user_agent}",
                    request.method, request.query
                ))
            }
        };
        context.write_response(ResponseSource::Other, &response)
    }

    fn check_body_limit(&mut self, head: &Request, _: ListenerKind) -> Result<usize, Response> {
        match head.path {
            "/locked" => Err(Response::problem(401, "No key.")),
            "/small" => Ok(SMALL_BODY_BYTES),
            "/upload" => Ok(usize::MAX),
            _ => Ok(carom::server::message::limits::MAX_BODY_BYTES),
        }
    }

    fn authorize_body(
        &mut self,
        head: &Request,
        context: RequestContext<'_, Self::ResumeValue>,
    ) -> Option<Handled> {
        (head.query == Some("authorize")).then(|| {
            let (responder, handled) = context.defer_response(ResponseSource::Api, TEST_TIMEOUT);
            self.responders.0.send(responder).unwrap();
            handled
        })
    }

    fn record_response(&mut self, source: ResponseSource, status: u16, elapsed: Duration) {
        self.stats.responses.lock().push((source, status, elapsed));
    }

    fn end_iteration(&mut self) {
        self.stats.iteration_count.fetch_add(1, SeqCst);
    }

    fn handle_tick(&mut self) {
        self.stats.tick_count.fetch_add(1, SeqCst);
    }
}

/// Generates `length` bytes of text in which any lost, duplicated or reordered range is detectable.
pub fn generate_pattern(length: usize) -> String {
    let mut text: String = (0..length / 8 + 1)
        .map(|index| format!("{index:07} "))
        .collect();
    text.truncate(length);
    text
}
