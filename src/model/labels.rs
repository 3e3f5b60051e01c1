//! A link's title and tags, used for search and never shown to visitors.

const MAX_TAG_BYTES: usize = 255;
const MAX_TAGS: usize = 32;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    #[error("contains text that is longer than {0} bytes")]
    TooLong(usize),
    #[error("contains a NUL character")]
    Nul,
    #[error("contains an empty tag")]
    EmptyTag,
    #[error("contains more than {MAX_TAGS} tags")]
    TooMany,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Title(String);

impl Title {
    pub const MAX_BYTES: usize = 1024;

    pub fn parse(text: &str) -> Result<Self, LabelError> {
        validate_label(text, Self::MAX_BYTES).map(Self)
    }

    /// Skips validation, for a stored title.
    pub(crate) fn new_unchecked(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Distinct tags, in input order.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Tags(Vec<String>);

impl Tags {
    pub fn parse(texts: &[String]) -> Result<Self, LabelError> {
        let mut tags = Vec::new();
        for text in texts {
            let tag = Self::parse_tag(text)?;
            if !tags.contains(&tag) {
                tags.push(tag);
            }
            if tags.len() > MAX_TAGS {
                return Err(LabelError::TooMany);
            }
        }
        Ok(Self(tags))
    }

    pub fn parse_tag(text: &str) -> Result<String, LabelError> {
        match text.trim() {
            "" => Err(LabelError::EmptyTag),
            tag => validate_label(tag, MAX_TAG_BYTES),
        }
    }

    /// Skips validation, for stored tags.
    pub(crate) fn new_unchecked(tags: Vec<String>) -> Self {
        Self(tags)
    }

    pub fn as_slice(&self) -> &[String] {
        &self.0
    }
}

fn validate_label(text: &str, max_bytes: usize) -> Result<String, LabelError> {
    if text.len() > max_bytes {
        Err(LabelError::TooLong(max_bytes))
    } else if text.contains('\0') {
        Err(LabelError::Nul)
    } else {
        Ok(text.to_owned())
    }
}
