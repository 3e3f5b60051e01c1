//! Serializes API requests that create or edit a link. Each has a URL that no other request has,
//! and all requests of a load have one length, so each is a patched copy of a template.

use std::ops::Range;

use super::LoadConfig;
use super::response_checker::ExpectedResponse;
use crate::api;
use crate::links::{self, Code};

/// URLs are numbered from a random start in this range, far from seeded links and those of other
/// runs.
const URL_NUMBER_RANGE: Range<u64> = 100_000_000_000..900_000_000_000;
const ALIAS_PLACEHOLDER: &str = "@@@@@@@@@@@@";

#[derive(Clone, Copy, PartialEq)]
pub enum WriteKind {
    Create,
    CreateWithAlias,
    /// Changes the URL of an existing link.
    Edit,
}

pub struct WriteTemplate {
    /// The request from the end of its path.
    suffix: Vec<u8>,
    digits_offset: usize,
    alias_offset: Option<usize>,
    last_number: u64,
}

impl WriteTemplate {
    pub fn new(host: &str, load: &LoadConfig) -> Self {
        let mut body = api::build_link_body(0, load.tag.as_deref());
        if load.write_kind == WriteKind::CreateWithAlias {
            body["alias"] = ALIAS_PLACEHOLDER.into();
        }
        let body = body.to_string();
        let close_header = if load.should_reconnect {
            "Connection: close\r\n"
        } else {
            ""
        };
        let suffix = format!(
            " HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {}\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n{close_header}\r\n{body}",
            load.api_key,
            body.len()
        );
        let find_in_body = |text: &str| Some(suffix.len() - body.len() + body.find(text)?);
        let url_offset = find_in_body(&links::build_url(0)).expect("the body contains the URL");
        Self {
            digits_offset: url_offset + links::DIGITS_OFFSET,
            alias_offset: find_in_body(ALIAS_PLACEHOLDER),
            suffix: suffix.into_bytes(),
            last_number: fastrand::u64(URL_NUMBER_RANGE),
        }
    }

    pub fn write_create(&mut self, output: &mut Vec<u8>) -> ExpectedResponse {
        output.extend_from_slice(b"POST /api/v1/urls");
        ExpectedResponse::Created(self.write_suffix(output))
    }

    pub fn write_edit(&mut self, code: Code, output: &mut Vec<u8>) -> ExpectedResponse {
        output.extend_from_slice(b"PATCH /api/v1/urls/");
        output.extend_from_slice(code.as_bytes());
        ExpectedResponse::Edited(self.write_suffix(output))
    }

    /// Returns the number in the request's URL.
    fn write_suffix(&mut self, output: &mut Vec<u8>) -> links::Digits {
        self.last_number += 1;
        let digits = links::encode_digits(self.last_number);
        self.suffix[self.digits_offset..][..links::DIGIT_COUNT].copy_from_slice(&digits);
        if let Some(offset) = self.alias_offset {
            // Random, so that aliases are scattered over the index as generated codes are.
            let alias = Code::from_base36(fastrand::u64(..), ALIAS_PLACEHOLDER.len() as u8);
            self.suffix[offset..][..ALIAS_PLACEHOLDER.len()].copy_from_slice(alias.as_bytes());
        }
        output.extend_from_slice(&self.suffix);
        digits
    }
}
