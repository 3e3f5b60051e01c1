//! The description of a link's fields. It drives both export formats, the import columns, the
//! dashboard's form conversion and link page, the audit log, and the output of `carom show`.
//!
//! The order of [`LINK_FIELDS`] is the order of the exported columns, so append new entries. Their
//! names are public. A new boolean or text field needs:
//!
//! 1. `model/options.rs`: its stored form.
//! 2. `service/links/fields.rs`: the request field, its validation, and whether it needs a key.
//! 3. This file: a [`Column`] and an entry in [`LINK_FIELDS`].
//! 4. `service/links/view.rs`: the response field, from which the OpenAPI schema is derived.
//! 5. `cli/link_args.rs`: its flag. For a text field, also its `--clear` value in `cli/edit.rs`.
//! 6. `management/dashboard/templates/options.html`: its input element.
//!
//! A field that affects redirects also needs `model/record.rs` and its logic in `redirect`.

use jiff::Timestamp;
use serde::Serialize;

use super::{Clearable, Fields, to_timestamp};
use crate::model::{Kind, Link, LinkState, PasswordHash, Rule, Status, Target, Title};

/// A column of an imported or exported file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Url,
    Code,
    /// A whole short URL, with or without its scheme.
    ShortUrl,
    /// More short URLs for the same target.
    CustomUrls,
    Domain,
    Owner,
    CreatedAt,
    StartsAt,
    ExpiresAt,
    ExpiredUrl,
    Title,
    Tags,
    Clicks,
    Bots,
    LastClickAt,
    Kind,
    Status,
    ForwardQuery,
    ForwardPath,
    IgnoreCase,
    MaxClicks,
    ConsumedClicks,
    Confirm,
    Password,
    HasPassword,
    PasswordHash,
    Rules,
    Disabled,
    /// Must stay last, for [`Self::COUNT`].
    Dedupe,
}

impl Column {
    pub const COUNT: usize = Self::Dedupe as usize + 1;
}

pub struct LinkField {
    pub column: Column,
    /// The name in JSON, CSV headers and forms.
    pub name: &'static str,
    pub get_value: fn(&Link) -> FieldValue,
    pub input: FieldInput,
}

/// How an imported cell or a form value is stored in [`Fields`], and how the field is displayed.
#[derive(Clone, Copy)]
pub enum FieldInput {
    Flag {
        set: fn(&mut Fields, Clearable<bool>),
        cli_name: &'static str,
        summary: &'static str,
    },
    Text {
        set: fn(&mut Fields, Clearable<String>),
        label: &'static str,
    },
    /// The syntax differs between files and forms, so each has its own code for this field.
    Custom,
}

/// Every field except the link's identity and click totals.
#[rustfmt::skip]
pub static LINK_FIELDS: &[LinkField] = {
    use {FieldInput::Custom, FieldValue::*};
    const fn describe(column: Column, name: &'static str, get_value: fn(&Link) -> FieldValue, input: FieldInput) -> LinkField {
        LinkField { column, name, get_value, input }
    }
    &[
        describe(Column::Title, "title", |link| Text(link.title.as_ref().map(Title::as_str)),
            FieldInput::Text { set: |fields, value| fields.title = value, label: "Title" }),
        describe(Column::Tags, "tags", |link| Tags(link.tags.as_slice()), Custom),
        describe(Column::StartsAt, "startsAt", |link| Time(link.options.starts_at.map(to_timestamp)), Custom),
        describe(Column::ExpiresAt, "expiresAt", |link| Time(link.expires_at.map(to_timestamp)), Custom),
        describe(Column::Kind, "kind", |link| Text((link.options.kind == Kind::Route).then_some("route")), Custom),
        describe(Column::Status, "status", |link| Status(link.options.status), Custom),
        describe(Column::ForwardQuery, "forwardQuery", |link| Flag(link.options.forward_query),
            FieldInput::Flag { set: |fields, value| fields.forward_query = value, cli_name: "forward-query", summary: "forwards the query" }),
        describe(Column::ForwardPath, "forwardPath", |link| Flag(link.options.forward_path),
            FieldInput::Flag { set: |fields, value| fields.forward_path = value, cli_name: "forward-path", summary: "forwards the path" }),
        describe(Column::IgnoreCase, "ignoreCase", |link| Flag(link.options.ignore_case),
            FieldInput::Flag { set: |fields, value| fields.ignore_case = value, cli_name: "ignore-case", summary: "ignores letter case" }),
        describe(Column::MaxClicks, "maxClicks", |link| Integer(link.options.max_clicks), Custom),
        describe(Column::ConsumedClicks, "spentClicks", |link| Integer(link.options.max_clicks.map(|_| link.consumed_clicks)), Custom),
        describe(Column::Confirm, "confirm", |link| Flag(link.options.confirm),
            FieldInput::Flag { set: |fields, value| fields.confirm = value, cli_name: "confirm", summary: "asks before it opens" }),
        describe(Column::HasPassword, "hasPassword", |link| Flag(link.options.password.is_some()), Custom),
        describe(Column::PasswordHash, "passwordHash", |link| Text(link.options.password.as_ref().map(PasswordHash::as_str)), Custom),
        describe(Column::Rules, "rules", |link| Rules(link.options.rules.as_slice()), Custom),
        // A block is local to this installation, and the link must not be imported as active.
        describe(Column::Disabled, "disabled", |link| Flag(link.state != LinkState::Active || link.options.block.is_some() || link.options.unknown.is_some()), Custom),
        describe(Column::Dedupe, "dedupe", |link| Flag(link.is_reusable()), Custom),
        describe(Column::ExpiredUrl, "expiredUrl", |link| Text(link.options.expired_url.as_ref().map(Target::as_str)),
            FieldInput::Text { set: |fields, value| fields.expired_url = value, label: "After expiry" }),
    ]
};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(untagged)]
pub enum FieldValue<'a> {
    Flag(bool),
    Count(u64),
    Integer(Option<i64>),
    Text(Option<&'a str>),
    Time(Option<Timestamp>),
    Status(Status),
    Tags(&'a [String]),
    Rules(&'a [Rule]),
}

impl FieldValue<'_> {
    pub fn is_default(self) -> bool {
        match self {
            Self::Flag(false) | Self::Count(0) | Self::Tags([]) | Self::Rules([]) => true,
            Self::Integer(None) | Self::Text(None) | Self::Time(None) => true,
            Self::Status(status) => status == Status::default(),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use utoipa::PartialSchema;

    use super::*;

    /// A field without an entry would be lost in an export.
    #[test]
    fn table_describes_every_stored_request_field() {
        let schema = serde_json::json!(Fields::schema());
        let mut names = Vec::from_iter(schema["properties"].as_object().unwrap().keys());
        names.retain(|name| LINK_FIELDS.iter().all(|field| field.name != *name));
        names.sort();
        let expected = [
            "alias",
            "codeLength",
            "domain",
            "owner",
            "password",
            "ttlSeconds",
            "url",
        ];
        assert_eq!(names, expected);
    }
}
