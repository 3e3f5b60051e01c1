//! Parses a link argument, which is either a code or a short URL.

use url::Url;

#[derive(clap::Args)]
pub struct LinkReference {
    /// The registered domain of the code [default: the base URL's domain]
    #[arg(long, value_name = "HOST", requires = "code")]
    domain: Option<String>,
}

pub enum LinkSelector<'a> {
    Code {
        domain: Option<&'a str>,
        code: &'a str,
    },
    ShortUrl(Url),
}

impl LinkReference {
    pub fn parse_selector<'a>(&'a self, code_or_url: &'a str) -> LinkSelector<'a> {
        // A code cannot contain a colon, so it never parses as a URL.
        match Url::parse(code_or_url) {
            Ok(url) => LinkSelector::ShortUrl(url),
            Err(_) => LinkSelector::Code {
                domain: self.domain.as_deref(),
                code: code_or_url,
            },
        }
    }
}
