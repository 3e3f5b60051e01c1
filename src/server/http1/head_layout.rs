//! The positions of a parsed request's parts within its head, so that a copy of the head need not be
//! parsed again when a suspended request is resumed.

use std::ops::Range;

use crate::server::message::{Framing, Headers, Method, ParsedRequest, Request, ResponseOptions};

pub struct HeadLayout {
    method: Method,
    method_name: Range<usize>,
    path: Range<usize>,
    query: Option<Range<usize>>,
    host: Option<Range<usize>>,
    user_agent: Range<usize>,
    referrer: Range<usize>,
    forwarded_for: Option<Range<usize>>,
    is_prefetch: bool,
    options: ResponseOptions,
    expects_continue: bool,
    framing: Framing,
}

impl HeadLayout {
    /// Returns `None` if a part is not in the head, as for a target in absolute form without a path.
    pub fn new(parsed: &ParsedRequest) -> Option<Self> {
        let (request, head) = (&parsed.request, parsed.head);
        let find_range = |part: &[u8]| match part.first() {
            Some(first_byte) => {
                (head.element_offset(first_byte)).map(|start| start..start + part.len())
            }
            None => Some(0..0),
        };
        Some(Self {
            method: request.method,
            method_name: find_range(parsed.method_name.as_bytes())?,
            path: find_range(request.path.as_bytes())?,
            query: request.query.map(str::as_bytes).and_then(find_range),
            host: request.host.and_then(find_range),
            user_agent: find_range(request.user_agent)?,
            referrer: find_range(request.referrer)?,
            forwarded_for: request.forwarded_for.and_then(find_range),
            is_prefetch: request.is_prefetch,
            options: parsed.options,
            expects_continue: parsed.expects_continue,
            framing: parsed.framing,
        })
    }

    /// `head` must be a copy of the head that this layout was made from.
    pub fn build_request<'a>(&self, head: &'a [u8]) -> Option<ParsedRequest<'a>> {
        let get_bytes = |range: &Range<usize>| &head[range.clone()];
        let get_text = |range: &Range<usize>| str::from_utf8(get_bytes(range)).ok();
        Some(ParsedRequest {
            request: Request {
                method: self.method,
                path: get_text(&self.path)?,
                query: self.query.as_ref().and_then(get_text),
                host: self.host.as_ref().map(get_bytes),
                user_agent: get_bytes(&self.user_agent),
                referrer: get_bytes(&self.referrer),
                forwarded_for: self.forwarded_for.as_ref().map(get_bytes),
                is_prefetch: self.is_prefetch,
                body: &[],
                headers: Headers::Http1Head(head),
            },
            method_name: get_text(&self.method_name)?,
            options: self.options,
            expects_continue: self.expects_continue,
            head,
            framing: self.framing,
        })
    }
}
