//! A generated list of patterns, in carom's syntax and in nginx's, and the requests that match it.
//!
//! Each request matches exactly one pattern. Its target is a link URL whose number consists of the
//! pattern's index and a captured path segment, so a correct `Location` proves both.

use anyhow::Result;

use crate::links::{self, Code, LinkSet};

/// The size of the list that is compared with nginx.
pub const PATTERN_COUNT: usize = 1_000;
const CAPTURE_DIGIT_COUNT: usize = 2;
const REQUESTS_PER_PATTERN: usize = 10_usize.pow(CAPTURE_DIGIT_COUNT as u32);
const LAST_SEGMENT: &str = "/how-links-get-short";

#[derive(Clone, Copy, PartialEq)]
enum PatternKind {
    Prefix,
    Placeholders,
    Regex,
    /// Starts with an optional language segment, so no prefix index can select it.
    RegexWithoutPrefix,
}

struct Pattern {
    index: usize,
    kind: PatternKind,
    first_segment: Code,
}

impl Pattern {
    fn format_regex(&self) -> String {
        let segment = self.first_segment;
        match self.kind {
            PatternKind::Prefix => format!("^/{segment}/(.*)$"),
            PatternKind::Placeholders => format!("^/{segment}/([^/]+)/([^/]+)$"),
            PatternKind::Regex => format!(r"^/{segment}/(\d+)/([a-z-]+)$"),
            PatternKind::RegexWithoutPrefix => {
                format!(r"^/(?:[a-z][a-z]/)?{segment}/(\d+)/([a-z-]+)$")
            }
        }
    }

    /// Returns the target, with `captures` in place of the request's last two segments.
    fn format_target(&self, captures: &str) -> String {
        let mut url = links::build_url((self.index * REQUESTS_PER_PATTERN) as u64);
        let digits_end = links::DIGITS_OFFSET + links::DIGIT_COUNT;
        let captured_range = digits_end - CAPTURE_DIGIT_COUNT..digits_end + LAST_SEGMENT.len();
        url.replace_range(captured_range, captures);
        url
    }

    fn format_regex_target(&self) -> String {
        self.format_target(match self.kind {
            PatternKind::Prefix => "$1",
            _ => "$1/$2",
        })
    }

    fn format_csv_row(&self) -> String {
        let segment = self.first_segment;
        let (source, target) = match self.kind {
            PatternKind::Prefix => (format!("/{segment}/*"), self.format_target(":splat")),
            PatternKind::Placeholders => (
                format!("/{segment}/:id/:slug"),
                self.format_target(":id/:slug"),
            ),
            _ => (self.format_regex(), self.format_regex_target()),
        };
        format!("{source},{target},302\n")
    }

    fn format_nginx_map_entry(&self) -> String {
        format!("~{} {};\n", self.format_regex(), self.format_regex_target())
    }

    fn format_nginx_location(&self) -> String {
        let (regex, target) = (self.format_regex(), self.format_regex_target());
        let location = format!("location ~ {regex} {{ return 302 {target}; }}");
        match self.kind {
            PatternKind::RegexWithoutPrefix => location + "\n",
            _ => format!(
                "location ^~ /{}/ {{ {location} return 404; }}\n",
                self.first_segment
            ),
        }
    }
}

/// 40% prefixes, 40% templates with placeholders and 20% regular expressions, interleaved.
pub struct PatternList(Vec<Pattern>);

impl PatternList {
    pub fn generate(pattern_count: usize) -> Self {
        let first_segments = LinkSet::for_peer(pattern_count).codes;
        let build_pattern = |(index, first_segment)| Pattern {
            index,
            kind: match index % 10 {
                4 => PatternKind::Regex,
                9 => PatternKind::RegexWithoutPrefix,
                0 | 2 | 5 | 7 => PatternKind::Prefix,
                _ => PatternKind::Placeholders,
            },
            first_segment,
        };
        let indexed_segments = first_segments.into_iter().enumerate();
        Self(indexed_segments.map(build_pattern).collect())
    }

    /// Returns the same number of request paths for each pattern.
    pub fn build_requests(&self) -> Result<LinkSet> {
        let paths = self.0.iter().flat_map(|pattern| {
            (0..REQUESTS_PER_PATTERN).map(|capture| {
                let segment = pattern.first_segment;
                Code::parse(&format!("{segment}/{capture:0CAPTURE_DIGIT_COUNT$}"))
            })
        });
        Ok(LinkSet {
            request_suffix: LAST_SEGMENT,
            ..LinkSet::new(paths.collect::<Result<_>>()?)
        })
    }

    pub fn format_csv(&self) -> String {
        self.0.iter().map(Pattern::format_csv_row).collect()
    }

    pub fn format_nginx_map(&self) -> String {
        self.0.iter().map(Pattern::format_nginx_map_entry).collect()
    }

    /// nginx selects the longest prefix location, not the first. That is equivalent here only
    /// because the patterns do not overlap.
    pub fn format_nginx_locations(&self) -> String {
        self.0.iter().map(Pattern::format_nginx_location).collect()
    }
}
