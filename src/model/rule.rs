//! Routing rules select another target for some requests. The first rule whose conditions all match
//! wins.
//!
//! [`Rule`] is the API format. The redirect path reads [`PackedRules`] directly from the cached
//! bytes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::options::is_default;
use super::{Millis, Target};

const MAX_RULES: usize = 64;
const MAX_CHOICES: usize = 32;
/// The maximum number of values per condition. There are about 250 countries.
const MAX_CONDITION_VALUES: usize = 256;
const MAX_LANGUAGE_BYTES: usize = 35;
const MAX_TOTAL_URL_BYTES: usize = 64 << 10;
/// Counts one separator per tag. With the other limits, this keeps a link's cache record below the
/// cache's maximum value size.
const MAX_TOTAL_LANGUAGE_BYTES: usize = 96 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Desktop,
    Mobile,
    Tablet,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum System {
    Android,
    Ios,
    Windows,
    Macos,
    Linux,
    Chromeos,
    Other,
}

/// An ISO 3166 code in upper case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Country(pub [u8; 2]);

impl Country {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let letters: [u8; 2] = text.trim_ascii().try_into().ok()?;
        letters
            .iter()
            .all(u8::is_ascii_alphabetic)
            .then(|| Self(letters.map(|letter| letter.to_ascii_uppercase())))
    }
}

/// A condition matches if the request has any of its values. An omitted condition always matches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    #[serde(skip_serializing_if = "is_default")]
    pub devices: Vec<Device>,
    #[serde(skip_serializing_if = "is_default")]
    pub systems: Vec<System>,
    /// Matched against the visitor's first language: `de` covers `de-AT`.
    #[serde(skip_serializing_if = "is_default")]
    pub languages: Vec<String>,
    /// Two-letter ISO 3166 codes.
    #[serde(skip_serializing_if = "is_default")]
    pub countries: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub from: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    /// The target of matching requests. A rule has this or `split`.
    #[serde(skip_serializing_if = "is_default")]
    pub url: Option<String>,
    /// Each visitor is assigned to one of these, in proportion to the weights.
    #[serde(skip_serializing_if = "is_default")]
    pub split: Vec<Choice>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    pub url: String,
    #[schema(maximum = 65535)]
    pub weight: u16,
}

/// Validated rules with normalized targets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules(Vec<Rule>);

impl Rules {
    /// An error contains the path of the invalid field, such as `[2].url`, and the reason.
    pub fn parse(
        rules: &[Rule],
        mut validate_target: impl FnMut(&str) -> Result<Target, String>,
    ) -> Result<Self, (String, String)> {
        if rules.len() > MAX_RULES {
            return Err((
                String::new(),
                format!("contains more than {MAX_RULES} rules"),
            ));
        }
        let validate_rule = |(index, rule): (usize, &Rule)| {
            rule.validate_and_normalize(&mut validate_target)
                .map_err(|(field_path, reason)| (format!("[{index}].{field_path}"), reason))
        };
        let rules = Self(
            rules
                .iter()
                .enumerate()
                .map(validate_rule)
                .collect::<Result<_, _>>()?,
        );
        let languages = rules.0.iter().flat_map(|rule| &rule.languages);
        if languages.map(|tag| tag.len() + 1).sum::<usize>() > MAX_TOTAL_LANGUAGE_BYTES {
            return Err((
                String::new(),
                "contains more than 96 KiB of language tags".into(),
            ));
        }
        match rules.urls().map(str::len).sum() {
            ..=MAX_TOTAL_URL_BYTES => Ok(rules),
            _ => Err((String::new(), "contains more than 64 KiB of URLs".into())),
        }
    }

    pub fn as_slice(&self) -> &[Rule] {
        &self.0
    }

    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(Rule::choices).map(|(_, url)| url)
    }

    pub(super) fn pack_rules(&self) -> Vec<u8> {
        self.0.iter().fold(Vec::new(), |buffer, rule| {
            let choices = rule.choices().map(|(weight, url)| (weight, url.as_bytes()));
            let (languages, countries) = (rule.languages.join(","), rule.countries.concat());
            let packed = PackedRule {
                devices: rule
                    .devices
                    .iter()
                    .fold(0, |bitmask, &device| bitmask | 1 << device as u8),
                systems: rule
                    .systems
                    .iter()
                    .fold(0, |bitmask, &system| bitmask | 1 << system as u8),
                languages: languages.as_bytes(),
                countries: countries.as_bytes(),
                from: rule.from.map(Timestamp::as_millisecond),
                until: rule.until.map(Timestamp::as_millisecond),
                total_weight: rule.choices().map(|(weight, _)| u32::from(weight)).sum(),
                choices: &choices
                    .fold(Vec::new(), |buffer, choice| append_encoded(buffer, &choice)),
            };
            append_encoded(buffer, &packed)
        })
    }
}

impl Rule {
    fn choices(&self) -> impl Iterator<Item = (u16, &str)> {
        let split = self
            .split
            .iter()
            .map(|choice| (choice.weight, &*choice.url));
        self.url
            .as_deref()
            .map(|url| (1, url))
            .into_iter()
            .chain(split)
    }

    fn validate_and_normalize(
        &self,
        validate_target: &mut impl FnMut(&str) -> Result<Target, String>,
    ) -> Result<Self, (String, String)> {
        let is_language = |tag: &String| {
            let is_subtag = |subtag: &str| {
                !subtag.is_empty() && subtag.bytes().all(|byte| byte.is_ascii_alphanumeric())
            };
            tag.len() <= MAX_LANGUAGE_BYTES && tag.split('-').all(is_subtag)
        };
        let is_country =
            |code: &String| code.len() == 2 && Country::parse(code.as_bytes()).is_some();
        let condition_sizes = [
            ("devices", self.devices.len()),
            ("systems", self.systems.len()),
            ("languages", self.languages.len()),
            ("countries", self.countries.len()),
        ];
        if let Some((field_path, _)) = condition_sizes
            .into_iter()
            .find(|&(_, count)| count > MAX_CONDITION_VALUES)
        {
            return Err((
                field_path.into(),
                format!("contains more than {MAX_CONDITION_VALUES} values"),
            ));
        }
        let constraints = [
            (
                self.url.is_some() != self.split.is_empty(),
                "url",
                "or else split must be given, and not both",
            ),
            (
                self.split.len() > MAX_CHOICES,
                "split",
                "contains more than 32 choices",
            ),
            (
                self.choices().all(|(weight, _)| weight == 0),
                "split",
                "needs a weight above 0",
            ),
            (
                !self.languages.iter().all(is_language),
                "languages",
                "must be tags such as de or pt-BR",
            ),
            (
                !self.countries.iter().all(is_country),
                "countries",
                "must be two-letter codes such as DE",
            ),
            (
                self.countries
                    .iter()
                    .any(|code| code.eq_ignore_ascii_case("UK")),
                "countries",
                "must name the United Kingdom as GB",
            ),
            (
                self.from
                    .zip(self.until)
                    .is_some_and(|(from, until)| until <= from),
                "until",
                "must be after from",
            ),
        ];
        if let Some((_, field_path, reason)) = constraints
            .into_iter()
            .find(|&(is_violated, ..)| is_violated)
        {
            return Err((field_path.into(), reason.into()));
        }
        let mut rule = self.clone();
        rule.countries
            .iter_mut()
            .for_each(|code| code.make_ascii_uppercase());
        let direct_url = rule.url.iter_mut().map(|url| ("url".to_owned(), url));
        let split = rule.split.iter_mut().enumerate();
        for (field_path, url) in direct_url
            .chain(split.map(|(index, choice)| (format!("split[{index}].url"), &mut choice.url)))
        {
            *url = validate_target(url)
                .map_err(|reason| (field_path, reason))?
                .as_str()
                .to_owned();
        }
        Ok(rule)
    }
}

/// The client attributes that rules can match. Each is computed lazily, only if a rule needs it.
pub trait ClientAttributes {
    fn get_platform(&mut self) -> (Device, System);
    fn get_language(&mut self) -> Option<&[u8]>;
    fn get_country(&mut self) -> Option<Country>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackedRules<'a>(pub(super) &'a [u8]);

#[derive(Serialize, Deserialize)]
struct PackedRule<'a> {
    devices: u8,
    systems: u8,
    languages: &'a [u8],
    countries: &'a [u8],
    from: Option<Millis>,
    until: Option<Millis>,
    total_weight: u32,
    /// Weights and URLs.
    choices: &'a [u8],
}

impl<'a> PackedRules<'a> {
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Returns the target that the rules select for this request, if any. A split divides the range
    /// of `split_point` by its weights, so a change of weights moves few visitors.
    pub fn select_target(
        self,
        now: Millis,
        split_point: u32,
        attributes: &mut impl ClientAttributes,
    ) -> Option<&'a [u8]> {
        let rule = decode_sequence::<PackedRule>(self.0)
            .find(|rule| rule.matches_request(now, attributes))?;
        let mut remaining_weight =
            ((u64::from(split_point) * u64::from(rule.total_weight)) >> u32::BITS) as u32;
        let is_selected = |&(weight, _): &(u16, &[u8])| {
            remaining_weight
                .checked_sub(weight.into())
                .map(|remainder| remaining_weight = remainder)
                .is_none()
        };
        decode_sequence(rule.choices)
            .find(is_selected)
            .map(|(_, url)| url)
    }

    pub(super) fn urls(self) -> impl Iterator<Item = &'a [u8]> {
        self.choices(|_| true).map(|(_, url)| url)
    }

    /// Returns the targets that can be selected at `now`. Those of rules that start later stay
    /// secret.
    pub fn active_urls(self, now: Millis) -> impl Iterator<Item = &'a [u8]> {
        let choices = self.choices(move |rule| rule.is_active_at(now));
        choices.filter_map(|(weight, url)| (weight > 0).then_some(url))
    }

    fn choices(
        self,
        filter: impl Fn(&PackedRule) -> bool,
    ) -> impl Iterator<Item = (u16, &'a [u8])> {
        (decode_sequence::<PackedRule>(self.0).filter(move |rule| filter(rule)))
            .flat_map(|rule| decode_sequence(rule.choices))
    }
}

impl PackedRule<'_> {
    fn is_active_at(&self, now: Millis) -> bool {
        self.from.is_none_or(|from| from <= now) && self.until.is_none_or(|until| now < until)
    }

    fn matches_request(&self, now: Millis, attributes: &mut impl ClientAttributes) -> bool {
        let matches_language = |language: &[u8]| {
            self.languages.split(|&byte| byte == b',').any(|tag| {
                language
                    .split_at_checked(tag.len())
                    .is_some_and(|(prefix, suffix)| {
                        prefix.eq_ignore_ascii_case(tag) && matches!(suffix, [] | [b'-', ..])
                    })
            })
        };
        let matches_country = |country: Country| self.countries.as_chunks().0.contains(&country.0);
        self.is_active_at(now)
            && (self.devices == 0 || self.devices & 1 << attributes.get_platform().0 as u8 != 0)
            && (self.systems == 0 || self.systems & 1 << attributes.get_platform().1 as u8 != 0)
            && (self.languages.is_empty()
                || attributes.get_language().is_some_and(matches_language))
            && (self.countries.is_empty() || attributes.get_country().is_some_and(matches_country))
    }
}

pub(super) fn append_encoded(mut buffer: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, &mut buffer)
        .map_or_else(|error| unreachable!("{error}"), |()| buffer)
}

fn decode_sequence<'a, T: Deserialize<'a>>(mut bytes: &'a [u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        let value;
        (value, bytes) = postcard::take_from_bytes(bytes).ok()?;
        Some(value)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    struct MockClient(System, &'static str, &'static str);

    impl ClientAttributes for MockClient {
        fn get_platform(&mut self) -> (Device, System) {
            (Device::Mobile, self.0)
        }

        fn get_language(&mut self) -> Option<&[u8]> {
            Some(self.1.as_bytes())
        }

        fn get_country(&mut self) -> Option<Country> {
            Country::parse(self.2.as_bytes())
        }
    }

    fn pack_json_rules(rules: serde_json::Value) -> Vec<u8> {
        let rules: Vec<Rule> = serde_json::from_value(rules).unwrap();
        Rules::parse(&rules, |url| Ok(Target::new_unchecked(url)))
            .unwrap()
            .pack_rules()
    }

    #[test]
    fn first_matching_rule_is_selected() {
        let rules = pack_json_rules(json!([
            { "url": "early", "until": "1970-01-01T00:00:01Z" },
            { "url": "both", "systems": ["ios"], "countries": ["at", "CH"] },
            { "url": "german", "languages": ["de"], "devices": ["tablet", "mobile"] },
        ]));
        let select_target = |now, mut client| {
            PackedRules(&rules)
                .select_target(now, 0, &mut client)
                .map(String::from_utf8_lossy)
        };
        assert_eq!(
            select_target(999, MockClient(System::Ios, "de", "AT")).unwrap(),
            "early"
        );
        assert_eq!(
            select_target(1000, MockClient(System::Ios, "de", "AT")).unwrap(),
            "both"
        );
        assert_eq!(
            select_target(1000, MockClient(System::Ios, "DE-at", "TC")).unwrap(),
            "german"
        );
        assert_eq!(
            select_target(1000, MockClient(System::Android, "den", "AT")),
            None
        );
    }

    #[test]
    fn split_distribution_follows_weights() {
        let choice = |url, weight| json!({ "url": url, "weight": weight });
        let rules = pack_json_rules(
            json!([{ "split": [choice("a", 3), choice("never", 0), choice("b", 1)] }]),
        );

        let mut client = MockClient(System::Other, "", "");
        let selections: Vec<_> = (0..4000)
            .map(|index| PackedRules(&rules).select_target(0, u32::MAX / 3999 * index, &mut client))
            .collect();
        let count_selections = |url: &[u8]| {
            selections
                .iter()
                .filter(|selection| **selection == Some(url))
                .count()
        };
        assert_eq!(count_selections(b"a"), 3000);
        assert_eq!(count_selections(b"a") + count_selections(b"b"), 4000);
    }
}
