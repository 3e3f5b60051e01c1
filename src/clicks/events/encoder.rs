//! Formats clicks as JSON Lines. An event contains neither an address nor a visitor hash.

use std::io::Write;

use foldhash::HashMap;

use crate::clicks::{ClickChunk, referrer};
use crate::model::{Code, LinkId, LinkKey, Millis};
use crate::store::{QueryTimeout, Store, generate_random_id};

pub(super) struct EventEncoder {
    pub lines: Vec<u8>,
    pub line_count: u64,
    /// The start of a line, up to the sequence number in its id.
    line_prefix: String,
    last_sequence: u64,
    /// The latest timestamp and its text, which consecutive clicks share.
    formatted_time: (Millis, Vec<u8>),
}

impl EventEncoder {
    pub fn new() -> Self {
        Self {
            lines: Vec::new(),
            line_count: 0,
            line_prefix: format!(r#"{{"id":"{:016x}-"#, generate_random_id()),
            last_sequence: 0,
            formatted_time: (Millis::MIN, Vec::new()),
        }
    }

    pub fn clear_lines(&mut self) {
        self.lines.clear();
        self.line_count = 0;
    }

    pub fn encode_chunk(&mut self, chunk: &ClickChunk, store: &Store) {
        let hosts = chunk
            .referrers
            .split(|&byte| byte == b'\n')
            .map(referrer::normalize_host);
        let hosts = Vec::from_iter(std::iter::once(None).chain(hosts));
        let exact_codes = load_exact_codes(chunk, store);
        for (click, details) in chunk.iter_details() {
            let (code, domain) = LinkKey::split_code_and_host(details.key);
            let code = exact_codes.get(&click.link).map_or(code, Code::as_str);
            let country = click
                .country
                .as_ref()
                .and_then(|country| str::from_utf8(&country.0).ok());
            self.start_line(details.timestamp);
            let (out, agent) = (&mut self.lines, click.agent);
            write_field(out, r#"","domain":"#, domain);
            write_field(out, r#","code":"#, Some(code));
            write_field(out, r#","target":"#, str::from_utf8(details.target).ok());
            write_field(
                out,
                r#","referrer":"#,
                hosts[usize::from(click.referrer)].as_deref(),
            );
            write_field(out, r#","country":"#, country);
            write_field(out, r#","browser":"#, agent.browser.name());
            write_field(out, r#","system":"#, agent.system_name());
            write_field(out, r#","device":"#, agent.device_name());
            out.extend_from_slice(match agent.is_bot {
                true => b",\"bot\":true}\n",
                false => b",\"bot\":false}\n",
            });
        }
    }

    /// Writes the id, and the time without its closing quote.
    fn start_line(&mut self, timestamp: Millis) {
        let (cached_timestamp, time_text) = &mut self.formatted_time;
        if std::mem::replace(cached_timestamp, timestamp) != timestamp {
            time_text.clear();
            let time = jiff::Timestamp::from_millisecond(timestamp).unwrap_or_default();
            _ = write!(time_text, r#"","time":"{time:.3}"#);
        }
        self.last_sequence += 1;
        self.line_count += 1;
        self.lines.extend_from_slice(self.line_prefix.as_bytes());
        (self.lines).extend_from_slice(itoa::Buffer::new().format(self.last_sequence).as_bytes());
        self.lines.extend_from_slice(time_text);
    }
}

#[inline]
fn write_field(out: &mut Vec<u8>, prefix: &str, value: Option<&str>) {
    out.extend_from_slice(prefix.as_bytes());
    serde_json::to_writer(out, &value).expect("a write to a Vec cannot fail");
}

/// Returns the codes of the links that were matched by a case-folded key, which lacks their letter
/// case. While the database is unavailable, their events have the case-folded code.
fn load_exact_codes(chunk: &ClickChunk, store: &Store) -> HashMap<LinkId, Code> {
    let folded =
        (chunk.iter_details()).filter(|(_, details)| LinkKey::is_case_folded_text(details.key));
    let mut ids = Vec::from_iter(folded.map(|(click, _)| click.link));
    if ids.is_empty() || !store.is_up() {
        return HashMap::default();
    }
    ids.sort_unstable();
    ids.dedup();
    let links = store.read(QueryTimeout::Interactive, |db| db.get_links_by_ids(&ids));
    links
        .into_iter()
        .flatten()
        .map(|link| (link.id, link.code))
        .collect()
}
