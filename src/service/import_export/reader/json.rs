//! Converts one JSON object, from JSON Lines or from a list in a JSON document, to cells.

use std::borrow::Cow;
use std::fmt;
use std::hash::BuildHasher;

use foldhash::HashMap;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::columns::ColumnMap;
use super::{ParsedLine, Survey};

/// The keys under which Shlink nests the fields of a link.
const NESTED_KEYS: [&str; 3] = ["meta", "visitsSummary", "deviceLongUrls"];
const MAX_CACHED_COLUMN_MAPS: usize = 1024;

#[derive(Deserialize, Hash)]
pub struct MemberKey<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An object's members in their order, with the values unparsed.
pub struct Members<'a>(pub Vec<(MemberKey<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(16)))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// Caches the column map of each key sequence, since most objects of a file have the same keys.
#[derive(Default)]
pub struct ColumnMapCache(HashMap<u64, ColumnMap>);

impl ColumnMapCache {
    /// `table` is the object's table in a database dump. Returns `None` if that has no links.
    pub fn parse_cells<'a>(
        &mut self,
        text: &'a str,
        table: Option<&str>,
        survey: &mut Survey,
    ) -> ParsedLine<'a> {
        let members = match parse_members(text.trim_end()) {
            Ok(members) => members,
            Err(reason) => return Some(Err(reason)),
        };
        if self.0.len() > MAX_CACHED_COLUMN_MAPS {
            self.0.clear();
        }
        let keys = || members.iter().map(|(key, _)| &key.0);
        let hasher = self.0.hasher();
        let keys_hash = keys().fold(hasher.hash_one(table), |keys_hash, key| {
            hasher.hash_one((keys_hash, key))
        });
        let columns = self.0.entry(keys_hash).or_insert_with(|| {
            let columns = ColumnMap::from_names(keys(), &survey.options.columns);
            match table {
                Some(table) if !columns.is_link_table() => survey.add_skipped_table(table),
                _ => survey.add_columns(&columns),
            }
            columns
        });
        (table.is_none() || columns.is_link_table())
            .then(|| columns.extract_cells(|index| decode_json_value(members[index].1.get())))
    }
}

/// Replaces each object under one of [`NESTED_KEYS`] with its members, named `outer.inner`.
fn parse_members(text: &str) -> Result<Vec<(MemberKey<'_>, &RawValue)>, String> {
    let parse_object = |text| {
        let members = serde_json::from_str(text).map(|Members(members)| members);
        members.map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            format!("the row is not a JSON object: {cause}")
        })
    };
    let mut members = parse_object(text)?;
    let is_nested = |(key, value): &mut (MemberKey, &RawValue)| {
        value.get().starts_with('{') && NESTED_KEYS.contains(&&*key.0)
    };
    for (outer_key, object) in Vec::from_iter(members.extract_if(.., is_nested)) {
        for (inner_key, value) in parse_object(object.get())? {
            let key = format!("{}.{}", outer_key.0, inner_key.0);
            members.push((MemberKey(key.into()), value));
        }
    }
    Ok(members)
}

/// Replaces each line break inside an object with a space.
pub fn join_lines(text: &[u8]) -> Cow<'_, [u8]> {
    let replace_break = |&byte: &u8| if b"\r\n".contains(&byte) { b' ' } else { byte };
    match memchr::memchr2(b'\r', b'\n', text.trim_ascii_end()) {
        Some(_) => text.iter().map(replace_break).collect(),
        None => text.into(),
    }
}

/// Returns a string's contents, an empty string for `null`, and the raw JSON of any other value.
fn decode_json_value(json: &str) -> Cow<'_, str> {
    match json
        .strip_prefix('"')
        .and_then(|suffix| suffix.strip_suffix('"'))
    {
        Some(text) if !text.contains('\\') => text.into(),
        // A lone surrogate, as in a truncated title, stays escaped.
        Some(text) => serde_json::from_str(json).map_or(text.into(), Cow::Owned),
        None if json == "null" => "".into(),
        None => json.into(),
    }
}
