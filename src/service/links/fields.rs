//! The link fields of create and edit requests, and how each is validated and applied.

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use crate::auth::Principal;
use crate::model::{
    Code, Kind, Link, LinkOptions, LinkState, MAX_FORWARDING_SEGMENTS, Millis, PasswordHash, Role,
    Rule, Rules, Status, Tags, Target, Title, YOURLS_PATH, is_reserved_path,
};
use crate::service::{Error, LinkService, Result, require_role};

const MAX_TTL_YEARS: i64 = 100;
const MAX_TTL_SECONDS: i64 = MAX_TTL_YEARS * 31_557_600;
const MAX_PASSWORD_BYTES: usize = 1024;

/// The outer `None` is an omitted field, and the inner `None` is an explicit `null`.
pub type Clearable<T> = Option<Option<T>>;

/// A create requires `url`. In an edit, an omitted field is unchanged, and `null` clears a field.
#[derive(Clone, Default, PartialEq, Deserialize, utoipa::ToSchema)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a JSON object"
)]
pub struct Fields {
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>, example = "https://example.com/a/long/path")]
    pub url: Clearable<String>,
    pub alias: Option<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>)]
    pub domain: Clearable<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<Kind>)]
    pub kind: Clearable<Kind>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<i64>, minimum = 1, maximum = 3_155_760_000_i64)]
    pub ttl_seconds: Clearable<i64>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Clearable<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub starts_at: Clearable<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>)]
    pub expired_url: Clearable<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>, max_length = 1024)]
    pub title: Clearable<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<Vec<String>>, max_items = 32)]
    pub tags: Clearable<Vec<String>>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<Status>)]
    pub status: Clearable<Status>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<bool>)]
    pub forward_query: Clearable<bool>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<bool>)]
    pub forward_path: Clearable<bool>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<bool>)]
    pub ignore_case: Clearable<bool>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<i64>, minimum = 1)]
    pub max_clicks: Clearable<i64>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<bool>)]
    pub confirm: Clearable<bool>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>, min_length = 1, max_length = 1024)]
    pub password: Clearable<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<Vec<Rule>>)]
    pub rules: Clearable<Vec<Rule>>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<bool>)]
    pub disabled: Clearable<bool>,
    #[schema(minimum = 8, maximum = 22)]
    pub code_length: Option<usize>,
    pub dedupe: Option<bool>,
    /// Transfers the link to this owner. Only in an edit, with an admin key.
    pub owner: Option<String>,
}

pub(in crate::service) fn deserialize_clearable<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Clearable<T>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl Fields {
    /// Builds a request body in which an unset field is omitted, and a cleared field is `null`.
    pub fn to_json(&self) -> Value {
        let mut body = Map::new();
        // The destructuring is exhaustive, so a new field does not compile until it is listed here.
        macro_rules! insert_fields {
            ($($field:ident: $name:literal,)*) => {
                let Fields { $($field),* } = self;
                $(body.extend($field.as_ref().map(|value| ($name.to_owned(), json!(value))));)*
            };
        }
        insert_fields! {
            url: "url", alias: "alias", domain: "domain", kind: "kind", ttl_seconds: "ttlSeconds",
            expires_at: "expiresAt", starts_at: "startsAt", title: "title", tags: "tags",
            status: "status", forward_query: "forwardQuery", forward_path: "forwardPath",
            ignore_case: "ignoreCase", max_clicks: "maxClicks", confirm: "confirm",
            password: "password", rules: "rules", disabled: "disabled", code_length: "codeLength",
            dedupe: "dedupe", owner: "owner", expired_url: "expiredUrl",
        }
        body.into()
    }

    /// Like [`Self::to_json`], with `hasPassword` in place of the password.
    pub(in crate::service) fn to_redacted_json(&self) -> Value {
        let mut body = Self {
            password: None,
            ..self.clone()
        }
        .to_json();
        if let Some(password) = &self.password {
            body["hasPassword"] = password.is_some().into();
        }
        body
    }

    /// Takes tens of milliseconds where there is a password, so it is done outside transactions.
    pub(in crate::service) fn hash_password(&self) -> Result<Clearable<PasswordHash>> {
        let hash_password = |password: &String| match password.len() {
            1..=MAX_PASSWORD_BYTES => Ok(PasswordHash::from_password(password)),
            _ => Err(Error::invalid_field(
                "password",
                format!("must be 1 to {MAX_PASSWORD_BYTES} bytes"),
            )),
        };
        self.password
            .as_ref()
            .map(|password| password.as_ref().map(hash_password).transpose())
            .transpose()
    }
}

impl LinkService {
    /// Applies all of `fields` except the password to `link`, and validates the result.
    pub(in crate::service) fn apply_fields(
        &self,
        principal: &Principal,
        fields: &Fields,
        link: &mut Link,
        now: Millis,
    ) -> Result<()> {
        if link.options.unknown.is_some() {
            return Err(Error::Conflict(format!(
                "the link {} has an option that this node does not know: edit it on an upgraded node",
                link.key()
            )));
        }
        let blocked_link = link.options.block.is_some().then(|| link.clone());
        let (was_route, old_domain) = (link.options.kind == Kind::Route, link.domain.clone());
        let was_reserved = is_reserved_path(link.code.as_str());
        // The owner of a link that is not served may still move it to an unreserved code.
        let was_admin_only = was_reserved && !link.violates_reservation();
        let old_code = fields.alias.is_some().then(|| link.code.clone());
        self.apply_code_and_labels(fields, link)?;
        let is_moved = link.domain != old_domain || old_code.is_some_and(|code| code != link.code);
        if is_moved {
            self.targets.check_domain_access(principal, &link.domain)?;
            self.targets.check_link_for_conflict(link)?;
        }
        if was_admin_only || is_reserved_path(link.code.as_str()) {
            require_role(principal, Role::Admin)?;
        }
        if is_moved && link.code.shadows_preview() && principal.role != Role::Admin {
            let reason = "needs an admin key to end in '+', which would hide a link's preview";
            return Err(Error::invalid_field("alias", reason));
        }
        self.apply_options(fields, &mut link.options)?;
        let is_route = link.options.kind == Kind::Route;
        if was_route || is_route {
            require_role(principal, Role::Admin)?;
        }
        link.target = match &fields.url {
            Some(Some(url)) if is_route => Target::parse_local(url),
            Some(Some(url)) => self.targets.validate_target(url),
            None if was_route == is_route => Ok(std::mem::take(&mut link.target)),
            Some(None) | None => return Err(Error::invalid_field("url", "is missing")),
        }
        .map_err(|error| Error::invalid_field("url", error))?;
        // Valid targets can still form a redirect loop if the link moves to a domain that was
        // registered later, or forwards paths to a domain's root.
        let changes_targets =
            fields.forward_path.is_some() || fields.url.is_some() || fields.rules.is_some();
        let forwarding_field =
            (link.options.forward_path && changes_targets).then_some("forwardPath");
        if let Some(field) = forwarding_field.or((link.domain != old_domain).then_some("domain"))
            && let Some(url) = self.targets.find_loop_target(link)
        {
            let reason = format!("could make a loop: {url} belongs to this installation");
            return Err(Error::invalid_field(field, reason));
        }
        if is_moved || changes_targets || fields.ignore_case.is_some() {
            self.targets.check_link_for_loops(&self.store, link)?;
        }
        if let Some(expires_at) = parse_expiry(fields, now)? {
            link.expires_at = expires_at;
        }
        if let Some(disabled) = fields.disabled {
            link.state = if disabled == Some(true) {
                LinkState::Disabled
            } else {
                LinkState::Active
            };
        }
        if let Some(old) = blocked_link {
            let is_enabling = matches!(fields.disabled, Some(None | Some(false)));
            self.check_blocked_link_edit(principal, &old, link, is_enabling)?;
        }
        check_link_constraints(link)
    }

    fn apply_code_and_labels(&self, fields: &Fields, link: &mut Link) -> Result<()> {
        if let Some(alias) = &fields.alias {
            if *alias == YOURLS_PATH[1..] {
                return Err(Error::invalid_field(
                    "alias",
                    "is one of the server's own routes",
                ));
            }
            link.code = Code::parse(alias).map_err(|error| Error::invalid_field("alias", error))?;
        }
        if let Some(name) = &fields.domain {
            link.domain = self.targets.resolve_domain(name.as_deref())?;
        }
        if let Some(text) = &fields.title {
            let title = text
                .as_deref()
                .filter(|text| !text.is_empty())
                .map(Title::parse);
            link.title = title
                .transpose()
                .map_err(|error| Error::invalid_field("title", error))?;
        }
        if let Some(texts) = &fields.tags {
            let tags = Tags::parse(texts.as_deref().unwrap_or_default());
            link.tags = tags.map_err(|error| Error::invalid_field("tags", error))?;
        }
        Ok(())
    }

    fn apply_options(&self, fields: &Fields, options: &mut LinkOptions) -> Result<()> {
        fn set_option<T: Copy + Default>(option: &mut T, field: Clearable<T>) {
            *option = field.map_or(*option, Option::unwrap_or_default);
        }
        set_option(&mut options.kind, fields.kind);
        set_option(&mut options.status, fields.status);
        set_option(&mut options.forward_query, fields.forward_query);
        set_option(&mut options.forward_path, fields.forward_path);
        set_option(&mut options.ignore_case, fields.ignore_case);
        set_option(&mut options.confirm, fields.confirm);
        options.max_clicks = fields.max_clicks.unwrap_or(options.max_clicks);
        if let Some(text) = &fields.starts_at {
            options.starts_at = text
                .as_deref()
                .map(|text| parse_timestamp("startsAt", text))
                .transpose()?;
        }
        if let Some(text) = &fields.expired_url {
            let url = (text.as_deref()).map(|text| self.targets.validate_external_target(text));
            options.expired_url = url
                .transpose()
                .map_err(|error| Error::invalid_field("expiredUrl", error))?;
        }
        if let Some(rules) = &fields.rules {
            let validate_target = |url: &str| {
                self.targets
                    .validate_target(url)
                    .map_err(|error| error.to_string())
            };
            options.rules = Rules::parse(rules.as_deref().unwrap_or_default(), validate_target)
                .map_err(|(field_path, reason)| {
                    Error::invalid_field(format!("rules{field_path}"), reason)
                })?;
        }
        Ok(())
    }
}

/// An anonymous request may create only a plain or expiring link on the default domain.
pub(super) fn check_anonymous_fields(fields: &Fields) -> Result<()> {
    fn is_set<T: Default + PartialEq>(field: &Option<Option<T>>) -> bool {
        matches!(field, Some(Some(value)) if *value != T::default())
    }
    // Destructure exhaustively, so that a new field is not open to anonymous requests by accident.
    let Fields {
        url: _,
        ttl_seconds: _,
        expires_at: _,
        dedupe: _,
        owner,
        alias,
        code_length,
        domain,
        kind,
        starts_at,
        expired_url,
        title,
        tags,
        status,
        forward_query,
        forward_path,
        ignore_case,
        max_clicks,
        confirm,
        password,
        rules,
        disabled,
    } = fields;
    let restricted_fields = [
        ("alias", alias.is_some()),
        ("codeLength", code_length.is_some()),
        ("owner", owner.is_some()),
        ("domain", is_set(domain)),
        ("kind", is_set(kind)),
        ("startsAt", is_set(starts_at)),
        ("expiredUrl", is_set(expired_url)),
        ("title", is_set(title)),
        ("tags", is_set(tags)),
        ("status", is_set(status)),
        ("forwardQuery", is_set(forward_query)),
        ("forwardPath", is_set(forward_path)),
        ("ignoreCase", is_set(ignore_case)),
        ("maxClicks", is_set(max_clicks)),
        ("confirm", is_set(confirm)),
        ("password", is_set(password)),
        ("rules", is_set(rules)),
        ("disabled", is_set(disabled)),
    ];
    restricted_fields
        .into_iter()
        .find(|&(_, is_present)| is_present)
        .map_or(Ok(()), |(field, _)| Err(Error::ApiKeyRequired { field }))
}

/// Validates the constraints that involve more than one field.
pub(in crate::service) fn check_link_constraints(link: &Link) -> Result<()> {
    let options = &link.options;
    let is_guarded = options.confirm || options.max_clicks.is_some() || options.password.is_some();
    let has_paths = || {
        let mut rule_urls = options.rules.urls();
        link.target.has_path() && rule_urls.all(|url| Target::new_unchecked(url).has_path())
    };
    let reject = |field, reason| Err(Error::invalid_field(field, reason));
    if link.violates_reservation() {
        let reason = "is a reserved path, which only links of the owner admin can use";
        return reject("alias", reason);
    }
    if options.max_clicks.is_some_and(|max| max < 1) {
        return reject("maxClicks", "must be at least 1");
    }
    if let (Some(start), Some(end)) = (options.starts_at, link.expires_at)
        && end <= start
    {
        return reject("startsAt", "must be before the link expires");
    }
    if options.forward_path && !has_paths() {
        return reject("forwardPath", "needs targets that have a path");
    }
    if options.forward_path && link.code.as_str().split('/').count() > MAX_FORWARDING_SEGMENTS {
        return reject("forwardPath", "needs a code of at most 4 segments");
    }
    let is_customized = options.rules != Rules::default() || options.status != Status::default();
    if options.kind == Kind::Route && (is_guarded || is_customized) {
        let reason = "route cannot be combined with status, rules, confirm, maxClicks or password";
        return reject("kind", reason);
    }
    Ok(())
}

fn parse_expiry(fields: &Fields, now: Millis) -> Result<Clearable<Millis>> {
    let requested_expiry = fields.expires_at.as_ref().and_then(Option::as_ref);
    let expires_at = match (fields.ttl_seconds.flatten(), requested_expiry) {
        (Some(_), Some(_)) => {
            let reason = "cannot be combined with ttlSeconds";
            return Err(Error::invalid_field("expiresAt", reason));
        }
        (Some(seconds @ 1..=MAX_TTL_SECONDS), None) => now + 1000 * seconds,
        (Some(_), None) => {
            let reason = format!("must be from 1 to {MAX_TTL_SECONDS} ({MAX_TTL_YEARS} years)");
            return Err(Error::invalid_field("ttlSeconds", reason));
        }
        (None, Some(text)) => parse_timestamp("expiresAt", text)?,
        (None, None) => {
            let is_cleared = fields.ttl_seconds.is_some() || fields.expires_at.is_some();
            return Ok(is_cleared.then_some(None));
        }
    };
    if expires_at <= now {
        return Err(Error::invalid_field("expiresAt", "is in the past"));
    }
    Ok(Some(Some(expires_at)))
}

fn parse_timestamp(field: &'static str, text: &str) -> Result<Millis> {
    let reason = "must be an RFC 3339 time with its zone, such as 2030-01-01T12:00:00Z";
    let timestamp = text
        .trim()
        .parse::<jiff::Timestamp>()
        .ok()
        // Years outside the RFC 3339 range are written with a sign.
        .filter(|_| !text.trim().starts_with(['-', '+']))
        .ok_or_else(|| Error::invalid_field(field, reason))?;
    Ok(timestamp.as_millisecond())
}
