//! The name-value pairs of a query string or a form body, for the API and the dashboard.
//!
//! An empty value, which HTML forms send for a blank input, is absent unless it is required.

use std::convert::Infallible;
use std::str::FromStr;

use bytes::Bytes;
use futures_util::stream;
use multra::Multipart;
use serde::de::DeserializeOwned;
use serde::de::value::{Error as ValueError, StrDeserializer};
use url::form_urlencoded::{self, Serializer};

use crate::server::message::Problem;
use crate::service::{Error, Result};

/// Exceeds the field count of the largest form, a link with 64 rules of 32 targets each.
const MAX_VALUES: usize = 6144;

#[derive(Clone, Default)]
pub(super) struct Form(Vec<(String, String)>);

impl Form {
    /// Accepts unknown and repeated names.
    pub fn parse(encoded: &[u8]) -> Self {
        let pairs = form_urlencoded::parse(encoded).into_owned();
        let non_empty_pairs = pairs.filter(|(_, value)| !value.is_empty());
        Self(non_empty_pairs.take(MAX_VALUES).collect())
    }

    /// Rejects unknown and repeated names: ignoring a mistyped filter could widen the scope of a
    /// request. `is_required` returns `None` for an unknown name.
    pub fn parse_strict(
        encoded: &[u8],
        is_required: impl Fn(&str) -> Option<bool>,
    ) -> Result<Self, Problem> {
        let mut form = Self::default();
        for (name, value) in form_urlencoded::parse(encoded) {
            let reject = |detail| Err(Problem::new(400, Some(&name), detail));
            match is_required(&name) {
                None => return reject("this route takes no such query parameter"),
                Some(_) if form.find(&name).is_some() => {
                    return reject("this parameter is given twice");
                }
                Some(false) if value.is_empty() => {}
                Some(_) => form.0.push((name.into(), value.into())),
            }
        }
        Ok(form)
    }

    /// Like [`Self::parse_multipart`], but requires the field `file`.
    pub fn parse_upload(content_type: &str, body: Bytes) -> Option<(Self, Bytes)> {
        let (form, file) = Self::parse_multipart(content_type, body)?;
        Some((form, file?))
    }

    /// Parses `multipart/form-data`. Returns the fields and the content of the field `file`.
    pub fn parse_multipart(content_type: &str, body: Bytes) -> Option<(Self, Option<Bytes>)> {
        let boundary = multra::parse_boundary(content_type).ok()?;
        let chunks = stream::iter([Ok::<_, Infallible>(body)]);
        let mut multipart = Multipart::new(chunks, boundary).ok()?;
        let (mut form, mut file) = (Self::default(), None);
        while let Some(field) = pollster::block_on(multipart.next_field()).ok()? {
            let name = field.name()?.to_owned();
            let content = pollster::block_on(field.bytes()).ok()?;
            match &*name {
                "file" => file = Some(content),
                name => form.add_field(name, String::from_utf8_lossy(&content)),
            }
        }
        Some((form, file))
    }

    pub fn from_pairs(pairs: &[(&str, &str)]) -> Self {
        let mut form = Self::default();
        pairs
            .iter()
            .for_each(|(name, value)| form.add_field(name, value));
        form
    }

    pub fn add_field(&mut self, name: &str, value: impl ToString) {
        let pair = (name.to_owned(), value.to_string());
        self.0.extend((!pair.1.is_empty()).then_some(pair));
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.0.retain(|(field_name, _)| field_name != name);
        self.add_field(name, value);
    }

    pub fn get_all(&self, name: &str) -> impl Iterator<Item = &str> {
        let matching_pairs = self
            .0
            .iter()
            .filter(move |(field_name, _)| field_name == name);
        matching_pairs.map(|(_, value)| &**value)
    }

    pub fn find(&self, name: &str) -> Option<&str> {
        self.get_all(name).next()
    }

    /// Returns the first value of `name`, or else an empty string.
    pub fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or_default()
    }

    pub fn get_required(&self, name: &str) -> Result<&str, Problem> {
        (self.find(name)).ok_or_else(|| Error::invalid_field(name, "is missing").into())
    }

    pub fn has_field(&self, name: &str) -> bool {
        !self.get(name).is_empty()
    }

    pub fn has_value(&self, name: &str, value: &str) -> bool {
        self.get_all(name).any(|field_value| field_value == value)
    }

    /// Returns the trimmed value of `name`, or `None` if it is blank.
    pub fn get_trimmed(&self, name: &str) -> Option<String> {
        let value = self.get(name).trim();
        (!value.is_empty()).then(|| value.to_owned())
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let query = self.to_query_string();
        let pairs = form_urlencoded::parse(query.as_bytes());
        serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs))
            .map_err(|error| Problem::new(400, Some(&error.path().to_string()), &error.to_string()))
    }

    pub fn parse_value<T: FromStr<Err: ToString>>(&self, name: &str) -> Result<Option<T>, Problem> {
        let value = self.find(name).map(T::from_str).transpose();
        value.map_err(|error| Problem::new(400, Some(name), &error.to_string()))
    }

    pub fn parse_number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let number = self.get_trimmed(name).map(|text| text.parse());
        (number.transpose()).map_err(|_| Error::invalid_field(name, "must be a whole number"))
    }

    /// Deserializes each value of `name` as a variant of the enum `T`.
    pub fn parse_variants<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>> {
        let deserialize_variant = |value| T::deserialize(StrDeserializer::<ValueError>::new(value));
        let variants: Result<_, _> = self.get_all(name).map(deserialize_variant).collect();
        variants.map_err(|error| Error::invalid_field(name, format!("is an {error}")))
    }

    pub fn parse_variant<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.parse_variants(name)?.pop())
    }

    /// Returns the pairs whose names start with `prefix`, with the prefix removed.
    pub fn extract_prefixed(&self, prefix: &str) -> Self {
        let strip_name_prefix = |(name, value): &(String, String)| {
            Some((name.strip_prefix(prefix)?.to_owned(), value.clone()))
        };
        Self(self.0.iter().filter_map(strip_name_prefix).collect())
    }

    pub fn pairs(&self) -> &[(String, String)] {
        &self.0
    }

    pub fn to_query_string(&self) -> String {
        Serializer::new(String::new())
            .extend_pairs(&self.0)
            .finish()
    }

    /// Returns `path` with these pairs as its query string.
    pub fn to_url(&self, path: &str) -> String {
        match self.0.is_empty() {
            true => path.to_owned(),
            false => format!("{path}?{}", self.to_query_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTENT_TYPE: &str = "multipart/form-data; boundary=x";
    const MULTIPART_BODY: &[u8] =
        b"--x\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\
        Content-Type: text/csv\r\n\r\nurl\r\n\r\n\xff\r\n\r\n--x\r\n\
        Content-Disposition: form-data; name=\"format\"\r\n\r\ncsv\r\n--x--\r\n";

    #[test]
    fn multipart_upload_preserves_file_bytes() {
        let (form, file) = Form::parse_upload(CONTENT_TYPE, MULTIPART_BODY.into()).unwrap();
        assert_eq!(&*file, b"url\r\n\r\n\xff\r\n");
        assert_eq!(form.to_query_string(), "format=csv");
    }

    #[test]
    fn upload_accepts_largest_file_and_any_file_name() {
        let content = "x".repeat(crate::management::MAX_BODY_BYTES - 200);
        for file_name in ["", "größe 表.csv", "a;b=%22c%22.csv", r"a\b.csv"] {
            let body = format!(
                "--x\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{file_name}\"\r\n\
                 \r\n{content}\r\n--x--\r\n"
            );
            let upload = Form::parse_upload(CONTENT_TYPE, body.into());
            assert!(
                upload.is_some_and(|(_, file)| file == content),
                "{file_name}"
            );
        }
    }

    #[test]
    fn truncated_upload_yields_complete_file_or_none() {
        for end in 0..MULTIPART_BODY.len() {
            let upload = Form::parse_upload(CONTENT_TYPE, MULTIPART_BODY[..end].into());
            assert!(upload.is_none_or(|(_, file)| file.len() == 10), "at {end}");
        }
    }
}
