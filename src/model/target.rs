//! Target URLs, and the base URL of this installation's short links.
//!
//! A [`Target`] contains only visible ASCII, so it can be copied into an HTTP header without
//! escaping.

use std::str::FromStr;

use url::{ParseError, Position, Url};

use super::key::MAX_HOST_BYTES;
use super::{Code, Domain};

pub const MAX_TARGET_BYTES: usize = 32 * 1024;
/// Schemes that run code or read local files in the visitor's browser.
const FORBIDDEN_SCHEMES: [&str; 4] = ["javascript", "data", "file", "vbscript"];

/// A normalized absolute URL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    #[error("is longer than the limit of 32 KiB")]
    TooLong,
    #[error("contains a control character, such as a line break")]
    ControlCharacter,
    #[error("is missing its scheme: start it with https:// or http://")]
    NoScheme,
    #[error("has the scheme {0:?}, which this server does not allow")]
    Scheme(String),
    #[error("has a user name or password before its host, which obscures its destination")]
    Credentials,
    #[error("is a short link of this installation")]
    SelfReference,
    #[error("is blocked: {0}")]
    Blocked(String),
    #[error("is not on the allowlist of this server")]
    NotAllowed,
    #[error("points to a private or local address, which needs an API key")]
    Private,
    #[error("does not exist: {0}")]
    Missing(String),
    #[error("must be a local path that starts with one '/', such as /users/jason")]
    NotLocal,
    #[error("is not a valid URL: {0}")]
    Malformed(ParseError),
}

impl Target {
    /// `is_own` returns whether a URL is a short link of this installation.
    pub fn parse(
        text: &str,
        schemes: &Schemes,
        is_own: impl FnOnce(&Url) -> bool,
    ) -> Result<Self, TargetError> {
        let text = trim_and_validate(text)?;
        let url = Url::parse(text).map_err(|error| match error {
            ParseError::RelativeUrlWithoutBase => TargetError::NoScheme,
            error => TargetError::Malformed(error),
        })?;
        if !schemes.is_allowed(url.scheme()) {
            // `example.com:8080/x` parses as the scheme `example.com`.
            let is_port = url
                .path()
                .split('/')
                .next()
                .is_some_and(|segment| segment.parse::<u16>().is_ok());
            let is_host = url.scheme().contains('.') || url.scheme() == "localhost";
            return Err(match is_host && is_port {
                true => TargetError::NoScheme,
                false => TargetError::Scheme(url.scheme().to_owned()),
            });
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(TargetError::Credentials);
        }
        if is_own(&url) {
            return Err(TargetError::SelfReference);
        }
        let mut normalized = String::from(url);
        // Only an opaque path, as in `mailto:`, keeps its spaces.
        if normalized.contains(' ') {
            normalized = normalized.replace(' ', "%20");
        }
        Self::from_normalized(normalized)
    }

    /// Parses the target of a route: a path of the application behind the proxy.
    pub fn parse_local(text: &str) -> Result<Self, TargetError> {
        let text = trim_and_validate(text)?;
        let url = Url::parse(&format!("http://local{text}"))
            .ok()
            .filter(|_| text.starts_with('/'));
        match url
            .as_ref()
            .map(|url| &url[Position::BeforePath..Position::AfterQuery])
        {
            Some(path) if !path.starts_with("//") => Self::from_normalized(path.to_owned()),
            _ => Err(TargetError::NotLocal),
        }
    }

    /// Returns the host without its port or trailing dot, or `None` if there is no valid host
    /// name.
    pub fn host(&self) -> Option<&str> {
        let (_, after_scheme) = self
            .0
            .split_once(':')
            .filter(|_| !self.0.starts_with('/'))?;
        let authority = after_scheme
            .strip_prefix("//")?
            .split(['/', '?', '#'])
            .next()?;
        let host_and_port = authority
            .rsplit_once(':')
            .filter(|_| !authority.ends_with(']'));
        let host = host_and_port
            .map_or(authority, |(host, _)| host)
            .trim_end_matches('.');
        (1..=MAX_HOST_BYTES).contains(&host.len()).then_some(host)
    }

    /// Whether segments can be appended to the path, which is false for `mailto:`.
    pub fn has_path(&self) -> bool {
        self.0
            .split_once(':')
            .is_none_or(|(_, after_scheme)| after_scheme.starts_with("//"))
            || self.0.starts_with('/')
    }

    fn from_normalized(normalized: String) -> Result<Self, TargetError> {
        match normalized.len() {
            ..=MAX_TARGET_BYTES => Ok(Self(normalized)),
            _ => Err(TargetError::TooLong),
        }
    }

    /// Skips validation, for a stored target.
    pub(crate) fn new_unchecked(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn trim_and_validate(text: &str) -> Result<&str, TargetError> {
    let text = text.trim();
    if text.len() > MAX_TARGET_BYTES {
        return Err(TargetError::TooLong);
    }
    // The URL parser would drop these silently.
    if text.bytes().any(|byte| byte.is_ascii_control()) {
        return Err(TargetError::ControlCharacter);
    }
    Ok(text)
}

/// The schemes that targets may have: `http`, `https`, and what the operator adds.
#[derive(Clone, Debug, Default)]
pub struct Schemes(Vec<String>);

impl Schemes {
    /// Whether the lower-case `scheme` is one that no configuration allows.
    pub fn is_forbidden(scheme: &str) -> bool {
        FORBIDDEN_SCHEMES.contains(&scheme)
    }

    pub fn with_extra(extra_schemes: &[String]) -> Result<Self, String> {
        let parse_scheme = |text: &String| {
            let name = text
                .trim()
                .trim_end_matches([':', '/'])
                .to_ascii_lowercase();
            if Self::is_forbidden(&name) {
                return Err(format!(
                    "{name}: links are unsafe for visitors and cannot be allowed"
                ));
            }
            match Url::parse(&format!("{name}://x")) {
                Ok(url) if url.scheme() == name => Ok(name),
                _ => Err(format!("{text:?} is not the name of a URL scheme")),
            }
        };
        extra_schemes
            .iter()
            .map(parse_scheme)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    fn is_allowed(&self, scheme: &str) -> bool {
        matches!(scheme, "http" | "https") || self.0.iter().any(|allowed| allowed == scheme)
    }
}

/// The prefix of this installation's short URLs. Its path ends in a slash.
#[derive(Clone, Debug)]
pub struct BaseUrl(Url);

impl BaseUrl {
    /// A registered domain is reached with the same scheme and port, at its root.
    pub fn build_short_url(&self, domain: &Domain, code: &Code) -> String {
        match domain.host() {
            None => format!("{}{}", self.0, code.encode_path()),
            Some(host) => {
                let port = &self.0[Position::AfterHost..Position::AfterPort];
                format!("{}://{host}{port}/{}", self.0.scheme(), code.encode_path())
            }
        }
    }

    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default().trim_end_matches('.')
    }

    /// `None` if the scheme is `http`.
    pub fn https_port(&self) -> Option<u16> {
        (self.0.port_or_known_default()).filter(|_| self.0.scheme() == "https")
    }

    /// Starts and ends with a slash.
    pub fn path(&self) -> &str {
        self.0.path()
    }

    /// `None` for the scheme's default port.
    pub fn port(&self) -> Option<u16> {
        self.0.port()
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// Returns the path of `url` relative to this installation's root, if it points to this
    /// installation. `http` and `https` are equivalent, since one usually redirects to the other.
    pub fn get_relative_path<'a>(
        &self,
        url: &'a Url,
        is_registered: impl FnOnce(&str) -> bool,
    ) -> Option<&'a str> {
        let host = url.host_str()?.trim_end_matches('.');
        if !matches!(url.scheme(), "http" | "https") || url.port() != self.0.port() {
            None
        } else if host == self.host() {
            url.path().strip_prefix(self.0.path())
        } else {
            url.path().strip_prefix('/').filter(|_| is_registered(host))
        }
    }
}

impl FromStr for BaseUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Url::parse(&format!("{}/", text.trim().trim_end_matches('/')))
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .filter(|url| url.query().is_none() && url.fragment().is_none())
            .filter(|url| url.username().is_empty() && url.password().is_none())
            .map(Self)
            .ok_or("expected an http or https URL with no query, such as https://s.example.com")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_target(text: &str) -> Result<String, TargetError> {
        let schemes = Schemes::with_extra(&["MAILTO:".to_owned()]).unwrap();
        let base_url: BaseUrl = "https://s.example.com".parse().unwrap();
        let is_own = |url: &Url| {
            base_url
                .get_relative_path(url, |_| false)
                .is_some_and(|path| !path.is_empty())
        };
        Target::parse(text, &schemes, is_own).map(|target| target.0)
    }

    #[test]
    fn parse_local_accepts_only_local_paths() {
        let parse = |text| Target::parse_local(text).map(|target| target.0);
        assert_eq!(parse("/users/../ä b?x=1").as_deref(), Ok("/%C3%A4%20b?x=1"));
        for text in [
            "users",
            "//example.com",
            "/\\example.com",
            "/.//example.com",
            "https://example.com",
        ] {
            assert_eq!(parse(text), Err(TargetError::NotLocal), "{text}");
        }
    }

    #[test]
    fn parse_normalizes_targets() {
        for (text, expected) in [
            ("HTTPS://Example.COM:443/Path", "https://example.com/Path"),
            (" https://example.com/a b\n", "https://example.com/a%20b"),
            ("mailto:a@example.com x", "mailto:a@example.com%20x"),
            ("https://s.example.com", "https://s.example.com/"),
            (
                "https://s.example.com:8443/a",
                "https://s.example.com:8443/a",
            ),
        ] {
            assert_eq!(parse_target(text).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn parse_error_identifies_cause() {
        for (text, error) in [
            ("example.com:8080/x", TargetError::NoScheme),
            ("tel:112", TargetError::Scheme("tel".into())),
            ("java\tscript:1", TargetError::ControlCharacter),
            ("https://:secret@example.com", TargetError::Credentials),
            ("http://S.example.com./a", TargetError::SelfReference),
            (
                &format!("https://example.com/{}", "ä".repeat(6000)),
                TargetError::TooLong,
            ),
        ] {
            assert_eq!(parse_target(text), Err(error), "{text}");
        }
    }

    #[test]
    fn script_and_malformed_schemes_cannot_be_allowed() {
        assert!(Schemes::with_extra(&["JavaScript".to_owned()]).is_err());
        assert!(Schemes::with_extra(&["a b".to_owned()]).is_err());
    }
}
