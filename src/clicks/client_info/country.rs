//! Resolves a client's country from a trusted proxy's header, or else from a GeoIP database in the
//! MaxMind DB format.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use maxminddb::PathElement::{self, Key};
use maxminddb::{LookupResult, MaxMindDbError, Reader};

use crate::model::Country;

type FieldPath = &'static [PathElement<'static>];

/// The field that contains the ISO 3166 code: in MaxMind's and DB-IP's databases, in IPinfo Lite,
/// and in IPinfo's other databases.
static COUNTRY_FIELDS: [FieldPath; 3] = [
    &[Key("country"), Key("iso_code")],
    &[Key("country_code")],
    &[Key("country")],
];

#[derive(Default)]
pub struct CountryResolver {
    header_name: Option<String>,
    database: Option<ArcSwap<CountryDatabase>>,
}

/// A database in which at least one network has a country code at `country_field`.
struct CountryDatabase {
    path: PathBuf,
    reader: Reader<Vec<u8>>,
    country_field: FieldPath,
}

impl CountryDatabase {
    /// Loads the whole file into memory, so that a lookup never blocks on disk I/O.
    fn load(path: &Path) -> Result<Self, String> {
        let format_error = |error| {
            format!(
                "cannot read {} as a MaxMind database: {error}",
                path.display()
            )
        };
        let reader = Reader::open_readfile(path).map_err(format_error)?;
        let Some(country_field) = find_country_field(&reader).map_err(format_error)? else {
            return Err(format!(
                "--geoip {} has no country codes (its type is {:?}): use a country or city database",
                path.display(),
                reader.metadata().database_type
            ));
        };
        Ok(Self {
            path: path.to_owned(),
            reader,
            country_field,
        })
    }
}

fn find_country_field(reader: &Reader<Vec<u8>>) -> Result<Option<FieldPath>, MaxMindDbError> {
    for record in reader.networks(Default::default())? {
        let record = record?;
        let mut fields = COUNTRY_FIELDS.into_iter();
        if let Some(field) = fields.find(|field| decode_country(&record, field).is_some()) {
            return Ok(Some(field));
        }
    }
    Ok(None)
}

fn decode_country(record: &LookupResult<Vec<u8>>, field: FieldPath) -> Option<Country> {
    let code: &str = record.decode_path(field).ok()??;
    Country::parse(code.as_bytes())
}

impl CountryResolver {
    pub fn open(header_name: Option<String>, file: Option<&Path>) -> Result<Self, String> {
        let database = file.map(CountryDatabase::load).transpose()?;
        Ok(Self {
            header_name,
            database: database.map(ArcSwap::from_pointee),
        })
    }

    /// Reads the database file again. If it is invalid, logs the cause and keeps the loaded one.
    pub fn reload_database(&self) {
        let Some(database) = &self.database else {
            return;
        };
        match CountryDatabase::load(&database.load_full().path) {
            Ok(new_database) => {
                database.store(Arc::new(new_database));
                tracing::info!("reloaded the GeoIP database");
            }
            Err(error) => tracing::error!("the previous GeoIP database stays in use: {error}"),
        }
    }

    /// `get_trusted_header` returns a header's value if a trusted proxy sent the request.
    #[inline]
    pub fn resolve_country<'a>(
        &self,
        get_trusted_header: impl FnOnce(&str) -> Option<&'a [u8]>,
        get_client_ip: impl FnOnce() -> IpAddr,
    ) -> Option<Country> {
        let header_country = self
            .header_name
            .as_deref()
            .and_then(get_trusted_header)
            .and_then(Country::parse);
        // Proxies send XX for an unknown country.
        header_country
            .filter(|country| country.0 != *b"XX")
            .or_else(|| {
                let database = self.database.as_ref()?.load();
                let record = database.reader.lookup(get_client_ip()).ok()?;
                decode_country(&record, database.country_field)
            })
    }
}
