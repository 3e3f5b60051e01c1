//! Classifies clients as bots or humans by the `User-Agent` header, and caches recent results.
//!
//! A user agent is human if it names a browser engine or a personal device and matches no bot
//! pattern. A bot that copies a browser's user agent exactly is classified as human.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use foldhash::fast::RandomState;
use xxhash_rust::xxh3::xxh3_64;

use super::platform::{self, Browser};
use crate::model::{Device, System};

/// Longer user agents are truncated to this length.
const MAX_AGENT_BYTES: usize = 512;
/// Longer alphanumeric sequences are ids or encoded data.
const MAX_WORD_BYTES: usize = 48;
const CACHE_SET_COUNT: usize = 512;

// Patterns are separated by `|` and match case-insensitively. Of two matches at the same offset the
// longer wins, so "compatible; MSIE" is human although "compatible;" is a bot pattern.

/// A user agent that matches any of these is a bot.
const BOT_PATTERNS: &[&str] = &[
    // Common bot names and functions.
    "bot|crawl|spider|scrap|fetch|archiv|index|scanner|checker|monitor|synthetic|preview|inspect",
    "validat|verif|analy|audit|survey|agent|proxy|probe|uptime|feed|rss/|parser|classif",
    "download|favicon|thumb|screenshot|capture|optimiz|transcod|securityheader|market",
    "snapshot| api |robot|(unknown version)",
    // The operator's contact URL or address.
    "http:|https:|www.|mailto:|.com|.org|.net|.io|.co;|.ai",
    // Positions where a bot inserts its name into a browser's user agent.
    "compatible;|(khtml, like gecko|safari/537.36;|, mozilla/",
    // Automated browsers.
    "headless|phantomjs|selenium|playwright|puppeteer|cypress|lighthouse|splash|ptst/|devtools",
    // Languages and their libraries.
    "python|perl|ruby|php|java/|curl|wget|httpclient|http-client|okhttp",
    // Link preview and site monitoring services.
    "google-|-google|googleother|googlemessages|facebookexternal|whatsapp/|cloudflare",
    "googleweblight|pingdom|statuscake|site24x7|catchpoint|dareboost|dejaclick|newsblur",
];

/// A user agent that matches none of these is a bot.
const HUMAN_PATTERNS: &[&str] = &[
    // Engines and browsers.
    "gecko|(khtml, like gecko)|webkit|trident/|presto/|opera|firefox/|browser|compatible; msie",
    "compatible; konqueror|lynx/|links (|elinks|w3m/|dillo/|netsurf/|mosaic|ucweb",
    "(khtml, like gecko, safari|compatible; u;|compatible; ibrowse|compatible; amiga",
    // Phones, consoles and televisions, and the apps on them.
    "android|iphone|ipad|(ios |cfnetwork|windows phone|blackberry|midp|symbian",
    "nintendo|playstation|roku|amiga|microsoft office/|compatible; ms-office|outlook|googleapp/",
    "fban/|fbpn/|player|quicktime/|upnp/|navigator|beos",
    // Names that coincidentally contain a bot pattern.
    "cubot|fubotv|camscanner|mozacfetch| .net|;.net|(.net",
];

struct BotMatcher {
    /// The bot patterns, followed by the human patterns.
    automaton: AhoCorasick,
    bot_pattern_count: usize,
}

static BOT_MATCHER: LazyLock<BotMatcher> = LazyLock::new(|| {
    let split_patterns = |lines: &'static [&str]| lines.iter().flat_map(|line| line.split('|'));
    BotMatcher {
        automaton: AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::DFA))
            .build(split_patterns(BOT_PATTERNS).chain(split_patterns(HUMAN_PATTERNS)))
            .expect("the patterns are within the automaton's size limits"),
        bot_pattern_count: split_patterns(BOT_PATTERNS).count(),
    }
});

impl BotMatcher {
    fn is_bot(&self, agent: &[u8]) -> bool {
        let mut has_human_pattern = false;
        for matched in self.automaton.find_iter(agent) {
            if matched.pattern().as_usize() >= self.bot_pattern_count {
                has_human_pattern = true;
            } else if !is_false_positive(agent, matched.range()) {
                return true;
            }
        }
        !has_human_pattern || is_bare_word(agent) || has_extra_linux_token(agent)
    }
}

/// Browsers and apps send a product with its version, or a platform in parentheses.
fn is_bare_word(agent: &[u8]) -> bool {
    !agent.iter().any(|byte| b"/( ".contains(byte))
}

/// Detects "(X11; Linux x86_64; Example)". A browser may put a distribution before "Linux", but
/// only a language and a version after it.
fn has_extra_linux_token(agent: &[u8]) -> bool {
    let platform = agent
        .strip_prefix(b"Mozilla/5.0 (X11; Linux ")
        .unwrap_or_default();
    let platform = platform
        .split(|&byte| byte == b')')
        .next()
        .unwrap_or_default();
    let mut trailing_tokens = platform
        .split(|&byte| byte == b';')
        .skip(1)
        .map(<[u8]>::trim_ascii);
    trailing_tokens.any(|token| matches!(token, [b'A'..=b'Z', _, _, remaining @ ..] if remaining.iter().all(u8::is_ascii_lowercase)))
}

/// Patterns can match coincidentally: inside longer words ("sabotage", "WebKit.Networking"), in
/// ids, and in an app named like a domain ("example.io/2.1").
fn is_false_positive(agent: &[u8], match_range: Range<usize>) -> bool {
    let (prefix, suffix) = (&agent[..match_range.start], &agent[match_range.end..]);
    let is_alphanumeric = |byte: &&u8| byte.is_ascii_alphanumeric();
    let leading_count = prefix.iter().rev().take_while(is_alphanumeric).count();
    let trailing_count = suffix.iter().take_while(is_alphanumeric).count();
    match &agent[match_range] {
        _ if leading_count + trailing_count > MAX_WORD_BYTES => true,
        [b'.', ..] => trailing_count > 0 || matches!(suffix, [b'/', b'0'..=b'9', b'.', ..]),
        b"bot" => leading_count > 0 && suffix.first().is_some_and(u8::is_ascii_lowercase),
        _ => false,
    }
}

/// The classification of a `User-Agent` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserAgentInfo {
    pub is_bot: bool,
    pub browser: Browser,
    pub device: Device,
    pub system: System,
}

/// One set of the two-way associative cache: user agent hashes with their classifications, newer
/// first. In a direct-mapped cache, two common user agents could evict each other repeatedly.
type CacheSet = [Option<(u64, (UserAgentInfo, u64))>; 2];

/// A per-event-loop classifier with a fixed-size cache of recent results.
pub struct UserAgentClassifier {
    matcher: &'static BotMatcher,
    hasher: RandomState,
    cache: Box<[CacheSet; CACHE_SET_COUNT]>,
}

impl UserAgentClassifier {
    /// Preallocates all memory that classification needs.
    pub fn new() -> Self {
        Self {
            matcher: &BOT_MATCHER,
            hasher: RandomState::default(),
            cache: Box::new([[None; 2]; CACHE_SET_COUNT]),
        }
    }

    /// A request without a user agent is classified as a bot.
    #[inline]
    pub fn classify_user_agent(&mut self, user_agent: &[u8]) -> UserAgentInfo {
        self.identify_user_agent(user_agent).0
    }

    /// Returns the classification, and a hash of `user_agent` that is the same on every node.
    #[inline]
    pub fn identify_user_agent(&mut self, user_agent: &[u8]) -> (UserAgentInfo, u64) {
        let text = &user_agent[..user_agent.len().min(MAX_AGENT_BYTES)];
        let hash = self.hasher.hash_one(text);
        let cache_set = &mut self.cache[hash as usize % CACHE_SET_COUNT];
        if let Some(&(_, identity)) = cache_set
            .iter()
            .flatten()
            .find(|(cached_hash, _)| *cached_hash == hash)
        {
            return identity;
        }
        let (device, system) = platform::detect_platform(text);
        let agent = UserAgentInfo {
            is_bot: self.matcher.is_bot(text),
            browser: Browser::from_user_agent(text),
            device,
            system,
        };
        let identity = (agent, xxh3_64(text));
        *cache_set = [Some((hash, identity)), cache_set[0]];
        identity
    }
}

impl Default for UserAgentClassifier {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_chrome_user_agent(platform: &str, suffix: &str) -> String {
        let engine = "AppleWebKit/537.36 (KHTML, like Gecko) Chrome/151.0.0.0 Safari/537.36";
        format!("Mozilla/5.0 ({platform}) {engine}{suffix}")
    }

    #[test]
    fn browsers_and_apps_are_classified_as_human() {
        let mut classifier = UserAgentClassifier::new();
        for agent in [
            &build_chrome_user_agent("Windows NT 10.0; Win64; x64", " Edg/151.0.0.0"),
            &build_chrome_user_agent("Linux; Android 15; CUBOT Note 90", ""),
            &build_chrome_user_agent(
                "Linux; Android 16; wv",
                " Instagram 410.0 (Google/google; Pixel 10)",
            ),
            "Mozilla/5.0 (X11; FreeBSD amd64; rv:153.0) Gecko/20100101 Firefox/153.0",
            "Mozilla/5.0 (compatible; MSIE 9.0; Windows NT 6.0)",
            "Mozilla/4.0 (compatible; MSIE 8.0; Trident/4.0; .NET CLR 3.5; Sabotage Ltd)",
            "Mozilla/5.0 (X11; Linux i686; de-AT; rv:9.0) Gecko/20100101 Firefox/9.0",
            &build_chrome_user_agent("Macintosh", " example.io/2.1 Electron/40.0"),
            &build_chrome_user_agent(
                "Android 16; wv",
                &format!(" id={0}rSs/{0}BoT", "x7".repeat(30)),
            ),
            "Recipes/41 CFNetwork/3900.1 Darwin/26.0.0",
        ] {
            assert!(
                !classifier.classify_user_agent(agent.as_bytes()).is_bot,
                "{agent}"
            );
        }
    }

    #[test]
    fn tools_previewers_and_crawlers_are_classified_as_bots() {
        let mut classifier = UserAgentClassifier::new();
        for agent in [
            "",
            "curl/8.99.0",
            "some-new-library/0.3",
            "WhatsApp/2.99.1 A",
            "Mozilla/5.0",
            "iphone",
            "exampled (unknown version) CFNetwork/3900.1 Darwin/26.0.0",
            &build_chrome_user_agent("Macintosh", " example-robots/2.0"),
            &build_chrome_user_agent("X11; Linux x86_64; Example", ""),
            &build_chrome_user_agent("X11; Linux x86_64", " ops@example.net"),
            &build_chrome_user_agent("X11; Linux x86_64", " ExampleBOT/1.0"),
            &build_chrome_user_agent("X11; Linux x86_64", " (compatible; Example/1.0)"),
            &build_chrome_user_agent("X11; Linux x86_64", " (+https://example.test/about)"),
            &build_chrome_user_agent("X11; Linux x86_64", "").replace("Chrome", "HeadlessChrome"),
            &build_chrome_user_agent("X11; Linux x86_64", "").replace("Gecko)", "Gecko; Example)"),
        ] {
            assert!(
                classifier.classify_user_agent(agent.as_bytes()).is_bot,
                "{agent}"
            );
        }
        assert!(classifier.classify_user_agent(&[0xff; 10_000]).is_bot);
    }

    #[test]
    fn classification_is_correct_after_cache_eviction() {
        let mut classifier = UserAgentClassifier::new();
        for number in (0..6 * CACHE_SET_COUNT).flat_map(|number| [number, number / 2]) {
            let is_bot = number % 3 == 0;
            let agent = format!("Firefox/{number}{}", if is_bot { " bot" } else { "" });
            assert_eq!(
                classifier.classify_user_agent(agent.as_bytes()).is_bot,
                is_bot,
                "{agent}"
            );
        }
    }
}
