//! Converts the cells of a row into the links to import.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::import::row_identity::RowIdentity;
use super::interface::Remedy;
use super::reader::{Cells, Column};
use super::values::{self, DateOrder, ParsedTime};
use super::{Error, ImportFindings, ImportOptions, quote_input};
use crate::auth::Principal;
use crate::model::{ClickTotals, Domain, Kind, Millis, PasswordHash, Role, Status, Title};
use crate::service::field_table::{FieldInput, LINK_FIELDS};
use crate::service::{Clearable, Fields, ImportedLink, Services, to_timestamp};

/// Domain names that other products export for links without a custom domain.
const PLACEHOLDER_DOMAINS: [&str; 4] = ["bit.ly", "dub.sh", "dub.link", "default"];
#[rustfmt::skip]
const DISABLED_STATES: [&str; 9] =
    ["disabled", "inactive", "deleted", "blocked", "banned", "expired", "paused", "suspended", "draft"];
const ACTIVE_STATES: [&str; 3] = ["active", "enabled", "live"];
const TIME_COLUMNS: [(Column, &str); 4] = [
    (Column::CreatedAt, "createdAt"),
    (Column::StartsAt, "startsAt"),
    (Column::ExpiresAt, "expiresAt"),
    (Column::LastClickAt, "lastClickAt"),
];
/// Each code duplicates the whole row in memory.
const MAX_CODES_PER_ROW: usize = 32;
const MISSING_PASSWORD_WARNING: &str =
    "the file lacks the link's password, so it is disabled: give it one, then enable it";

const LOST_CHARACTER_MESSAGE: &str =
    "url has U+FFFD in place of a character that was lost in a change of encoding";
const LONG_TITLE_WARNING: &str = "the title is cut to 1,024 bytes";

type Warnings = Vec<Cow<'static, str>>;

pub enum ConversionError {
    Row(String),
    /// The file is ambiguous, and the user must choose with an option.
    File(String),
}

impl From<String> for ConversionError {
    fn from(reason: String) -> Self {
        Self::Row(reason)
    }
}

/// Per-file conversion state: the domain mapping and the date order.
pub struct RowConverter<'a> {
    services: &'a Services,
    options: &'a ImportOptions,
    /// The domain that the user chose for every link.
    domain_override: Option<Domain>,
    /// The single unregistered domain, which is mapped to the default domain.
    unregistered_domain: Option<Domain>,
    /// Caches the last host lookup, since consecutive rows usually have the same host.
    cached_domain: Option<(String, bool, Domain)>,
    may_register: bool,
    date_order: Option<DateOrder>,
    /// Whether the prescan found dates in both orders, so that the order cannot be inferred.
    has_mixed_date_orders: bool,
    /// The error for the first ambiguous date.
    ambiguous_date_error: Option<Error>,
    findings: ImportFindings,
}

impl<'a> RowConverter<'a> {
    pub fn new(
        services: &'a Services,
        principal: &Principal,
        options: &'a ImportOptions,
        declared_date_order: Option<DateOrder>,
    ) -> Result<Self, Error> {
        let resolve_override = |name| super::resolve_domain_option(services, name);
        Ok(Self {
            domain_override: options
                .domain
                .as_deref()
                .map(resolve_override)
                .transpose()?,
            unregistered_domain: None,
            cached_domain: None,
            may_register: principal.role == Role::Admin,
            date_order: options.date_order.or(declared_date_order),
            findings: ImportFindings::default(),
            has_mixed_date_orders: false,
            ambiguous_date_error: None,
            services,
            options,
        })
    }

    pub fn get_date_order(&self) -> Option<DateOrder> {
        self.date_order.filter(|_| !self.has_mixed_date_orders)
    }

    pub fn into_findings(mut self) -> ImportFindings {
        if let Some(host) = self.unregistered_domain.as_ref().and_then(Domain::host) {
            let default_host = self.services.targets.base_url.host();
            self.findings.add_note(&format!(
                "{host} is not a registered domain, so its links are on the default domain, {default_host}"
            ));
        }
        self.findings
    }

    /// Stops the import instead of generating a code for a row that may have one.
    pub fn check_code_column(&self, line: u64, cells: &Cells) -> Result<(), Error> {
        let Some(name) = &cells.possible_code_column else {
            return Ok(());
        };
        Err(Error::UnknownColumns {
            message: format!(
                "line {line}: the column {} may contain the links' codes or old addresses: {}",
                quote_input(name),
                self.options
                    .interface
                    .describe_remedy(Remedy::AssignColumns)
            ),
            names: vec![name.clone()],
        })
    }

    /// Infers the file's domains and date order from a row, before anything is imported. Returns
    /// the number of links in the row.
    pub fn prescan_row(&mut self, line: u64, cells: &Cells) -> Result<u64, Error> {
        self.check_code_column(line, cells)?;
        let names = self.parse_names(cells).unwrap_or_default();
        for &(host, _) in &names {
            if let Err(ConversionError::File(reason)) =
                self.resolve_domain(host, cells.is_native_export)
            {
                return Err(Error::at_line(line, reason));
            }
        }
        for (column, name) in TIME_COLUMNS {
            let Some(text) = cells.get(column) else {
                continue;
            };
            if self.options.date_order.is_some() || text.as_bytes().get(4) == Some(&b'-') {
                continue;
            }
            match ParsedTime::parse(text) {
                Ok(ParsedTime::ImpliesOrder(order, _)) => {
                    self.has_mixed_date_orders |= *self.date_order.get_or_insert(order) != order;
                }
                Ok(ParsedTime::Ambiguous { .. }) if self.ambiguous_date_error.is_none() => {
                    self.ambiguous_date_error = Some(Error::at_line(
                        line,
                        self.format_ambiguous_date_error(name, text),
                    ));
                }
                _ => {}
            }
        }
        Ok(names.len() as u64)
    }

    pub fn finish_prescan(&mut self) -> Result<(), Error> {
        let is_order_unknown = self.has_mixed_date_orders || self.date_order.is_none();
        let ambiguous_date_error = self
            .ambiguous_date_error
            .take()
            .filter(|_| is_order_unknown);
        ambiguous_date_error.map_or(Ok(()), Err)
    }

    /// Returns the row's links and its warnings. Only the first link gets the click totals.
    pub fn convert_row(
        &mut self,
        cells: &Cells,
    ) -> Result<(Vec<ImportedLink>, Warnings), ConversionError> {
        let (mut first_link, warnings) = self.build_imported_link(cells)?;
        let mut names = self.parse_names(cells)?.into_iter();
        let mut assign_name = |imported: &mut ImportedLink, (host, code): HostAndCode| {
            imported.domain = self.resolve_domain(host, cells.is_native_export)?;
            imported.fields.alias = code.map(decode_code).transpose()?;
            // Dub names the root `_root`.
            if matches!(imported.fields.alias.as_deref(), Some("" | "_root"))
                && !cells.is_native_export
            {
                let remedy = self.options.interface.describe_remedy(Remedy::SetRootUrl);
                return Err(
                    format!("the row is for a domain's root, which has no code: {remedy}").into(),
                );
            }
            Ok::<_, ConversionError>(())
        };
        assign_name(&mut first_link, names.next().unwrap_or_default())?;
        let mut imported_links = vec![first_link];
        for extra_name in names {
            let mut imported = imported_links[0].clone();
            imported.totals = ClickTotals::default();
            assign_name(&mut imported, extra_name)?;
            imported_links.push(imported);
        }
        Ok((imported_links, warnings))
    }

    fn parse_names<'c>(&self, cells: &'c Cells) -> Result<Vec<HostAndCode<'c>>, String> {
        let short_url = cells
            .get(Column::ShortUrl)
            .map(|text| self.split_short_url(text));
        let (mut host, mut code) = short_url.unwrap_or_default();
        match cells.get(Column::Code) {
            Some(text) if text.contains("://") => (host, code) = self.split_short_url(text),
            // A spreadsheet converted a code such as 007 or 1e5 to a number, but left the short URL
            // intact.
            Some(text) if code.is_some_and(|code| is_same_number(text, code)) => {}
            Some(text) => code = Some(text),
            None => {}
        }
        let host = match cells.get_nullable(Column::Domain) {
            // Another product's default domain may be a registered domain here.
            Some(None) if !cells.is_native_export => host,
            domain_cell => domain_cell.unwrap_or(host),
        };
        // A list with any separator, or a JSON array.
        let Some(custom_links) = cells.get(Column::CustomUrls) else {
            return Ok(vec![(host, code)]);
        };
        let custom_links = custom_links
            .split([',', ';', '|', ' ', '[', ']', '"', '\r', '\n', '\t'])
            .filter(|entry| !entry.is_empty());
        let mut names: Vec<_> = custom_links
            .map(|text| self.split_short_url(text))
            .collect();
        if names.is_empty() || code.is_some() {
            names.push((host, code));
        }
        match names.len() {
            ..=MAX_CODES_PER_ROW => Ok(names),
            _ => Err(format!("the row has more than {MAX_CODES_PER_ROW} codes")),
        }
    }

    /// Splits a short URL, whose scheme and host are optional, into host and code.
    fn split_short_url<'c>(&self, text: &'c str) -> HostAndCode<'c> {
        if let Some(code) = text.strip_prefix(self.services.targets.base_url.as_str()) {
            return (None, Some(code));
        }
        let (has_scheme, host_and_path) = text
            .split_once("://")
            .map_or((false, text), |(_, suffix)| (true, suffix));
        match host_and_path.split_once('/') {
            Some((host, code)) if has_scheme || host.contains('.') => (Some(host), Some(code)),
            _ if has_scheme => (Some(host_and_path), Some("")),
            _ => (None, Some(text)),
        }
    }

    fn resolve_domain(
        &mut self,
        host: Option<&str>,
        is_native_export: bool,
    ) -> Result<Domain, ConversionError> {
        let Some(host) = host.filter(|_| self.domain_override.is_none()) else {
            return Ok(self.domain_override.clone().unwrap_or_default());
        };
        if let Some((cached_host, was_native_export, domain)) = &self.cached_domain
            && (&**cached_host, *was_native_export) == (host, is_native_export)
        {
            return Ok(domain.clone());
        }
        let name = host.split_once("://").map_or(host, |(_, name)| name);
        let name = name.trim_end_matches('/');
        let name = name
            .rsplit_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .map_or(name, |parts| parts.0);
        let requested_domain: Domain = values::parse_named_value("domain", name, str::parse)?;
        let domain = match self
            .services
            .targets
            .resolve_domain(requested_domain.host())
        {
            Ok(domain) => domain,
            // The import registers the domain, so that an export round-trips.
            Err(_) if is_native_export && self.may_register => requested_domain,
            Err(_)
                if requested_domain
                    .host()
                    .is_some_and(|host| PLACEHOLDER_DOMAINS.contains(&host)) =>
            {
                Domain::default()
            }
            Err(_) => match self
                .unregistered_domain
                .get_or_insert_with(|| requested_domain.clone())
            {
                unregistered_domain if *unregistered_domain == requested_domain => {
                    Domain::default()
                }
                unregistered_domain => {
                    let [first, second] = [&*unregistered_domain, &requested_domain]
                        .map(|domain| domain.host().unwrap_or_default());
                    return Err(ConversionError::File(format!(
                        "the file names several domains that are not registered, such as {first} \
                         and {second}: {} {second}",
                        self.options
                            .interface
                            .describe_remedy(Remedy::ChooseDomains)
                    )));
                }
            },
        };
        self.cached_domain = Some((host.to_owned(), is_native_export, domain.clone()));
        Ok(domain)
    }

    fn build_imported_link(
        &mut self,
        cells: &Cells,
    ) -> Result<(ImportedLink, Warnings), ConversionError> {
        let read_flag = |column, name| parse_cell(cells, column, name, values::parse_flag);
        let read_count = |column, name| parse_cell(cells, column, name, values::parse_count);
        let parse_limit = |text: &str| {
            text.parse()
                .or_else(|_| Ok(values::parse_count(text)? as i64))
        };
        let [created_at, starts_at, expires_at, last_click_at] =
            TIME_COLUMNS.map(|time_column| self.parse_time_cell(cells, time_column));
        let parse_rules = |text: &str| {
            serde_json::from_str(text)
                .map_err(|error| format!("rules {}", quote_input(&error.to_string())))
        };
        let mut fields = Fields {
            url: Some(cells.get(Column::Url).map(str::to_owned)),
            starts_at: starts_at?
                .map(|millis| millis.map(|millis| to_timestamp(millis).to_string())),
            tags: cells
                .get_nullable(Column::Tags)
                .map(|cell| cell.map(values::parse_tags)),
            // The "kind" column of another product's file may contain anything.
            kind: (cells.get(Column::Kind) == Some("route")).then_some(Some(Kind::Route)),
            ..Fields::default()
        };
        for field in LINK_FIELDS {
            match field.input {
                FieldInput::Flag { set, .. } => {
                    set(&mut fields, read_flag(field.column, field.name)?)
                }
                FieldInput::Text { set, .. } => {
                    let cell = cells.get_nullable(field.column);
                    set(&mut fields, cell.map(|text| text.map(str::to_owned)));
                }
                FieldInput::Custom => {}
            }
        }
        let mut warnings = cells.warnings.clone();
        if let Some(Some(title)) = &mut fields.title
            && title.len() > Title::MAX_BYTES
        {
            title.truncate(title.floor_char_boundary(Title::MAX_BYTES));
            warnings.push(LONG_TITLE_WARNING.into());
        }
        if !self.options.tags.is_empty() {
            let tags = fields.tags.get_or_insert_default().get_or_insert_default();
            tags.extend_from_slice(&self.options.tags);
        }
        if cells
            .get(Column::Url)
            .is_some_and(|url| !url.is_ascii() && url.contains(char::REPLACEMENT_CHARACTER))
        {
            return Err(ConversionError::Row(LOST_CHARACTER_MESSAGE.into()));
        }
        if cells
            .get(Column::Kind)
            .is_some_and(|kind| !matches!(kind, "route" | "redirect"))
        {
            self.findings.add_unused_column("kind");
        }
        if cells.get(Column::Owner).is_some()
            && (self.options.owner.is_some() || !self.may_register)
        {
            self.findings.add_unused_column("owner");
        }
        fields.disabled = read_flag(Column::Disabled, "disabled")?;
        fields.max_clicks = parse_cell(cells, Column::MaxClicks, "maxClicks", parse_limit)?;
        fields.password = get_plaintext_password(cells).map(|text| Some(text.to_owned()));
        let rules_cell = cells.get_nullable(Column::Rules);
        fields.rules = (rules_cell.map(|cell| cell.map(parse_rules).transpose())).transpose()?;
        fields.dedupe = read_flag(Column::Dedupe, "dedupe")?.flatten();
        self.apply_status(cells, &mut fields)?;
        let parse_hash =
            |text: &str| PasswordHash::parse(text).ok_or("is not a hash that carom made");
        let password = match parse_cell(cells, Column::PasswordHash, "passwordHash", parse_hash) {
            Err(_) if !cells.is_native_export => None,
            result => result?.flatten(),
        };
        let password = password.filter(|_| fields.password.is_none());
        // A link that had a password is never imported as publicly accessible.
        let is_truthy = |column| {
            cells
                .get(column)
                .is_some_and(|cell| values::parse_flag(cell) != Ok(false))
        };
        let lacks_password = [Column::Password, Column::HasPassword, Column::PasswordHash]
            .into_iter()
            .any(is_truthy)
            && password.is_none()
            && fields.password.is_none();
        if lacks_password {
            fields.disabled = Some(Some(true));
            warnings.push(MISSING_PASSWORD_WARNING.into());
        }
        let clicks = read_count(Column::Clicks, "clicks")?.flatten().unwrap_or(0);
        let read_owner =
            || parse_cell(cells, Column::Owner, "owner", str::parse).map(Option::flatten);
        let imported = ImportedLink {
            domain: Domain::default(),
            owner: match &self.options.owner {
                Some(owner) => Some(owner.clone()),
                // A non-admin principal imports as its own owner, regardless of the owner column.
                None if self.may_register => read_owner()?,
                None => None,
            },
            created_at: created_at?.flatten(),
            expires_at: expires_at?,
            totals: ClickTotals {
                clicks,
                bots: read_count(Column::Bots, "bots")?
                    .flatten()
                    .unwrap_or(0)
                    .min(clicks),
                last_click_at: last_click_at?.flatten().unwrap_or(0).max(0),
            },
            consumed_clicks: read_count(Column::ConsumedClicks, "spentClicks")?
                .flatten()
                .unwrap_or(clicks) as i64,
            present_columns: cells.get_present_columns(),
            row_identity: RowIdentity::default(),
            alternate_identities: Vec::new(),
            password,
            fields,
        };
        Ok((imported, warnings))
    }

    fn parse_time_cell(
        &mut self,
        cells: &Cells,
        (column, name): (Column, &str),
    ) -> Result<Clearable<Millis>, ConversionError> {
        let cell = match cells.get_nullable(column) {
            None => return Ok(None),
            // MySQL's zero date and Chhoto's 0 mean no value.
            Some(text) => {
                text.filter(|text| !matches!(*text, "0" | "0.0") && !text.starts_with("0000-00-00"))
            }
        };
        let Some(text) = cell else {
            return Ok(Some(None));
        };
        let parsed_time = values::parse_named_value(name, text, ParsedTime::parse)?;
        if let ParsedTime::ImpliesOrder(order, _) = parsed_time {
            self.date_order.get_or_insert(order);
        }
        let millis = parsed_time.resolve_millis(self.date_order);
        Ok(Some(Some(millis.ok_or_else(|| {
            ConversionError::File(self.format_ambiguous_date_error(name, text))
        })?)))
    }

    fn format_ambiguous_date_error(&self, name: &str, text: &str) -> String {
        format!(
            "{name} {} may have its day or its month first: {}",
            quote_input(text),
            self.options
                .interface
                .describe_remedy(Remedy::ChooseDateOrder)
        )
    }

    /// A numeric status is the HTTP redirect status; a word indicates whether the link is disabled.
    fn apply_status(&mut self, cells: &Cells, fields: &mut Fields) -> Result<(), String> {
        let word = cells
            .get(Column::Status)
            .filter(|word| !word.contains(char::is_numeric));
        match word.map(str::to_ascii_lowercase).as_deref() {
            None => {
                fields.status = parse_cell(cells, Column::Status, "status", values::parse_status)?
            }
            Some("permanent") => fields.status = Some(Status::try_from(301).ok()),
            Some("temporary") => fields.status = Some(None),
            Some(word) if DISABLED_STATES.contains(&word) => fields.disabled = Some(Some(true)),
            Some(word) if ACTIVE_STATES.contains(&word) => {}
            Some(_) => self.findings.add_note(
                "the status column has words that are neither an HTTP status nor a link's state, \
                 and they are not imported",
            ),
        }
        Ok(())
    }
}

/// A link's host and code, each of which may be missing.
type HostAndCode<'a> = (Option<&'a str>, Option<&'a str>);

fn decode_code(path: &str) -> Result<String, String> {
    let code = percent_decode_str(path.trim_matches('/')).decode_utf8();
    let code = code.map_err(|_| {
        format!(
            "the code {} has escapes that are not UTF-8",
            quote_input(path)
        )
    });
    Ok(code?.into_owned())
}

/// With an exponent, a spreadsheet shows as few as three digits.
fn is_same_number(displayed: &str, code: &str) -> bool {
    let parse_number = |text: &str| text.replace(',', ".").parse::<f64>().ok();
    let tolerance = if displayed.contains("E+") { 0.005 } else { 0.0 };
    let numbers = parse_number(displayed).zip(parse_number(code));
    numbers.is_some_and(|(displayed, code)| (displayed - code).abs() <= tolerance * code)
}

fn parse_cell<T>(
    cells: &Cells,
    column: Column,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, &'static str>,
) -> Result<Clearable<T>, String> {
    let parse_text = |text: Option<&str>| {
        text.map(|cell| values::parse_named_value(name, cell, parse))
            .transpose()
    };
    cells.get_nullable(column).map(parse_text).transpose()
}

/// Returns the password cell, unless it is a boolean or another product's hash.
pub fn get_plaintext_password<'c>(cells: &'c Cells) -> Option<&'c str> {
    (cells.get(Column::Password)).filter(|text| values::is_plaintext_password(text))
}
