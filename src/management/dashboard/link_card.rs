//! The view model of a link, for list pages and the link's detail page.

use super::HOME_PATH;
use super::context::PageContext;
use super::format::{
    capitalize, format_count_with_noun, get_variant_name, strip_scheme, truncate_text,
};
use crate::management::form::Form;
use crate::model::{Flag, FlagKind, Kind, Link, LinkState, now_ms};
use crate::service::{ListedLink, Page};

/// The number of colors that the style sheet defines for initials.
const COLOR_COUNT: u32 = 6;
/// Lists the cursors of the preceding pages, nearest first and separated by dots, because a cursor
/// only leads forward.
const PREVIOUS_CURSORS_PARAM: &str = "previous";
/// Bounds the length of a page's URL.
const MAX_PREVIOUS_CURSORS: usize = 20;
/// Stands for the empty cursor in [`PREVIOUS_CURSORS_PARAM`].
const FIRST_PAGE_MARKER: &str = "~";

pub(super) struct LinkCard {
    /// The query string that identifies the link to the pages under `/admin/link`.
    pub query: String,
    pub short_url: String,
    pub label: String,
    pub url: String,
    pub title: String,
    /// The first alphanumeric character of the target's host.
    pub initial: char,
    pub color_index: u32,
    /// Each tag with the URL of the list filtered by it.
    pub tags: Vec<(String, String)>,
    /// Each badge's text with its CSS class.
    pub badges: Vec<(&'static str, &'static str)>,
    /// Kind, reason and time.
    pub flags: Vec<(String, String, String)>,
    /// `None` if the viewer is the owner.
    pub owner: Option<String>,
    pub created: String,
    pub clicks: String,
    pub is_disabled: bool,
    pub is_blocked: bool,
    pub is_reported: bool,
}

/// One page of a list.
#[derive(Default)]
pub(super) struct LinkCardList {
    pub items: Vec<LinkCard>,
    pub pages: PageLinks,
}

#[derive(Default)]
pub(super) struct PageLinks {
    pub first_url: Option<String>,
    pub previous_url: Option<String>,
    pub next_url: Option<String>,
}

impl PageLinks {
    pub fn new(context: &PageContext, next_cursor: Option<&str>) -> Self {
        let build_page_url = |cursor: &str, previous_cursors: &[&str]| {
            let cursor = if cursor == FIRST_PAGE_MARKER {
                ""
            } else {
                cursor
            };
            context.current_url_with(&[
                ("cursor", cursor),
                (PREVIOUS_CURSORS_PARAM, &previous_cursors.join(".")),
            ])
        };
        let current_cursor = context.query.find("cursor");
        let mut cursors = vec![current_cursor.unwrap_or(FIRST_PAGE_MARKER)];
        if let Some(text) = current_cursor.and(context.query.find(PREVIOUS_CURSORS_PARAM)) {
            cursors.extend(text.split('.').take(MAX_PREVIOUS_CURSORS));
        }
        Self {
            first_url: current_cursor.map(|_| build_page_url("", &[])),
            previous_url: cursors
                .get(1)
                .map(|cursor| build_page_url(cursor, &cursors[2..])),
            next_url: next_cursor.map(|cursor| build_page_url(cursor, &cursors)),
        }
    }
}

impl LinkCardList {
    pub fn new(context: &PageContext, Page { items, next_cursor }: Page<ListedLink>) -> Self {
        Self {
            items: items
                .iter()
                .map(|listed| LinkCard::new(context, listed))
                .collect(),
            pages: PageLinks::new(context, next_cursor.as_deref()),
        }
    }
}

pub(super) fn encode_link_query(code: &str, domain: Option<&str>) -> String {
    Form::from_pairs(&[("code", code), ("domain", domain.unwrap_or_default())]).to_query_string()
}

pub(super) fn build_link_query(link: &Link) -> String {
    encode_link_query(link.code.as_str(), link.domain.host())
}

impl LinkCard {
    pub fn new(context: &PageContext, listed: &ListedLink) -> Self {
        let ListedLink {
            link,
            totals,
            flags,
        } = listed;
        let (options, now) = (&link.options, now_ms());
        let has_flag = |kind| flags.iter().any(|flag| flag.kind == kind);
        let (is_disabled, is_blocked) =
            (link.state == LinkState::Disabled, options.block.is_some());
        let is_limit_reached = options
            .max_clicks
            .is_some_and(|max_clicks| link.consumed_clicks >= max_clicks);
        #[rustfmt::skip]
        let badges = [
            (is_blocked, "Blocked", "error"),
            (has_flag(FlagKind::Reported), "Reported", "warning"),
            (has_flag(FlagKind::Broken), "Broken", "warning"),
            (is_disabled, "Disabled", "warning"),
            (link.expires_at.is_some_and(|expires_at| expires_at <= now), "Expired", "warning"),
            (is_limit_reached, "Used up", "warning"),
            (options.starts_at.is_some_and(|starts_at| starts_at > now), "Scheduled", ""),
            (options.password.is_some(), "Password", ""),
            (!options.rules.as_slice().is_empty(), "Rules", ""),
            (options.kind == Kind::Route, "Route", ""),
        ];
        let short_url = context.services.targets.build_short_url(link);
        let url = link.target.as_str();
        let host = strip_scheme(url).trim_start_matches("www.");
        let initial = host.chars().find(char::is_ascii_alphanumeric);
        let host = host.bytes().take_while(|&byte| byte != b'/');
        let build_tag_link = |tag: &String| {
            let url = Form::from_pairs(&[("tag", tag)]).to_url(HOME_PATH);
            (tag.clone(), context.append_time_zone(&url))
        };
        let format_flag = |flag: &Flag| {
            let time = context.format_time(flag.created_at);
            let kind = capitalize(&get_variant_name(&flag.kind));
            match flag.urls.is_empty() {
                true => (kind, flag.reason.clone(), time),
                false => (
                    kind,
                    format!(
                        "{} (target: {})",
                        flag.reason,
                        truncate_text(&flag.urls.join(", "))
                    ),
                    time,
                ),
            }
        };
        let mut query = Form::parse(build_link_query(link).as_bytes());
        query.set("tz", context.get_time_zone_override());
        Self {
            query: query.to_query_string(),
            label: format_link_label(&short_url),
            short_url,
            url: truncate_text(url.strip_prefix("https://").unwrap_or(url)),
            title: (link.title.as_ref()).map_or_else(String::new, |title| title.as_str().into()),
            initial: initial.unwrap_or('/').to_ascii_uppercase(),
            color_index: host.map(u32::from).sum::<u32>() % COLOR_COUNT,
            tags: link.tags.as_slice().iter().map(build_tag_link).collect(),
            badges: (badges.into_iter().filter(|badge| badge.0))
                .map(|(_, name, css_class)| (name, css_class))
                .collect(),
            flags: flags.iter().map(format_flag).collect(),
            owner: (link.owner != context.principal.owner).then(|| link.owner.to_string()),
            created: context.format_date(link.created_at),
            clicks: format_count_with_noun(totals.clicks, "click"),
            is_disabled,
            is_blocked,
            is_reported: has_flag(FlagKind::Reported),
        }
    }
}

/// Formats `short_url` for display: percent-decoded and without its scheme.
pub(super) fn format_link_label(short_url: &str) -> String {
    let decoded = percent_encoding::percent_decode_str(strip_scheme(short_url));
    decoded.decode_utf8_lossy().into_owned()
}
