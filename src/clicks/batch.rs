//! Encodes half a second of one node's clicks as a batch. This is a persistent format.
//!
//! Layout: a version byte, the timestamp and a dictionary of dimension values. Then the client
//! profiles: their count, and for each, twice its value count (plus one for a bot) and its values.
//! Then one entry per link and profile, sorted by link id: four times the profile index (plus two
//! if it has multiple clicks, plus one if it starts a new link), the delta from the previous id,
//! and the click count.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::dimensions::{
    DIRECT_LABEL, Dictionary, Dimension, DimensionValue, OTHER_LABEL, ValueId, ValueInterner,
};
use super::ingest::buffer::{Click, ClickChunk};
use super::ingest::referrer;
use super::supplement::SupplementWriter;
use super::timeseries::SeriesId;
use super::varint::{DecodeError, read_varint, write_varint};
use super::visitors::DailyKey;
use super::visitors::segment::{SketchEntry, SketchWriter};
use super::visitors::sketch::{COUPON_BITS, Sketch};
use crate::model::{LinkId, Millis};

const VERSION: u8 = 2;
/// Further referrer hosts count as "other", in this batch only.
const MAX_HOSTS: usize = 4096;
/// How many of those hosts one link may add, so that referrer spam on one link leaves capacity for
/// the others.
const MAX_HOSTS_PER_LINK: usize = 256;
/// These bound the writer's memory.
const MAX_CLICKS: usize = 1 << 19;
const MAX_TARGET_BYTES: usize = 4 << 20;
/// Enough for a profile per click, including the chunk that exceeds `MAX_CLICKS`.
const PROFILE_BITS: u32 = 20;
const LOW_LINK_BITS: u32 = u64::BITS - PROFILE_BITS - COUPON_BITS;
/// The coupon of a click that counts as no visitor. It is outside the sketch.
const NO_COUPON: u32 = (1 << COUPON_BITS) - 1;
/// A referrer, a country, a browser, a system and a device.
const MAX_PROFILE_VALUES: usize = 5;

pub struct EncodedBatch {
    pub counts: Vec<u8>,
    /// See [`supplement`](super::supplement).
    pub supplement: Vec<u8>,
}

/// Accumulates clicks into one batch.
#[derive(Default)]
pub struct BatchWriter {
    /// Whether no client dimension is recorded except the bot flag.
    omits_dimensions: bool,
    /// `None` if visitors are not counted.
    visitor_key: Option<DailyKey>,
    supplement: SupplementWriter,
    /// Each click as a `u64` of its link, profile and coupon, grouped by the high link id bits that
    /// do not fit in it.
    sort_keys: BTreeMap<LinkId, Vec<u64>>,
    click_count: usize,
    profiles: HashMap<u64, u32>,
    encoded_profiles: Vec<u8>,
    hosts: HashMap<String, ValueId>,
    host_count_by_link: HashMap<LinkId, usize>,
    interner: ValueInterner,
    dictionary: Dictionary,
}

/// The resolution state of one referrer in a [`ClickChunk`].
enum Referrer {
    Interned(ValueId),
    New(String),
    Other,
}

impl BatchWriter {
    pub fn new(records_dimensions: bool) -> Self {
        Self {
            omits_dimensions: !records_dimensions,
            ..Self::default()
        }
    }

    /// Counts visitors with `key`, which must be that of the batch's day.
    pub fn with_visitor_key(self, key: Option<DailyKey>) -> Self {
        Self {
            visitor_key: key,
            ..self
        }
    }

    pub fn is_full(&self) -> bool {
        self.click_count >= MAX_CLICKS || self.supplement.target_bytes >= MAX_TARGET_BYTES
    }

    pub fn click_count(&self) -> usize {
        self.click_count
    }

    pub fn add_clicks(&mut self, chunk: &ClickChunk) {
        let direct = Referrer::Interned(
            self.interner
                .intern_value((Dimension::Referrer, DIRECT_LABEL)),
        );
        let parsed_referrers = chunk.referrers.split(|&byte| byte == b'\n').map(|line| {
            referrer::normalize_host(line).map_or(Referrer::Other, |host| {
                match self.hosts.get(&host) {
                    Some(&value) => Referrer::Interned(value),
                    None => Referrer::New(host),
                }
            })
        });
        let mut referrers: Vec<_> = std::iter::once(direct).chain(parsed_referrers).collect();
        let high_bits = |click: &Click| click.link >> LOW_LINK_BITS << LOW_LINK_BITS;
        let mut sort_keys = std::mem::take(&mut self.sort_keys);
        for clicks in chunk.clicks.chunk_by(|a, b| high_bits(a) == high_bits(b)) {
            let sort_keys = sort_keys.entry(high_bits(&clicks[0])).or_default();
            sort_keys.extend(clicks.iter().map(|click| {
                let referrer =
                    self.intern_referrer(&mut referrers[usize::from(click.referrer)], click.link);
                let profile = u64::from(self.intern_profile(click, referrer));
                let coupon = (self.visitor_key.filter(|_| !click.agent.is_bot))
                    .map_or(NO_COUPON, |key| key.compute_coupon(click.visitor));
                ((click.link as u64) << PROFILE_BITS | profile) << COUPON_BITS | u64::from(coupon)
            }));
        }
        self.sort_keys = sort_keys;
        self.click_count += chunk.clicks.len();
        for (click, details) in chunk.iter_details() {
            if details.has_rules && !click.agent.is_bot {
                (self.supplement)
                    .add_target_click(click.link, &String::from_utf8_lossy(details.target));
            }
        }
    }

    pub fn finish(mut self, timestamp: Millis) -> EncodedBatch {
        let mut out = vec![VERSION];
        write_varint(&mut out, timestamp as u64);
        self.dictionary.finish(&self.interner, &mut out);
        write_varint(&mut out, self.profiles.len() as u64);
        out.extend(self.encoded_profiles);
        let (mut last_link_id, mut sketches, mut sketch) =
            (0, SketchWriter::default(), Sketch::default());
        let get_low_link_bits = |key: u64| key >> (PROFILE_BITS + COUPON_BITS);
        for (high_bits, mut sort_keys) in self.sort_keys {
            sort_keys.sort_unstable_by_key(|key| key >> COUPON_BITS);
            for link_keys in
                sort_keys.chunk_by(|&a, &b| get_low_link_bits(a) == get_low_link_bits(b))
            {
                let link = high_bits | get_low_link_bits(link_keys[0]) as LinkId;
                for group in link_keys.chunk_by(|a, b| a >> COUPON_BITS == b >> COUPON_BITS) {
                    let profile = group[0] >> COUPON_BITS & ((1 << PROFILE_BITS) - 1);
                    let (has_multiple_clicks, is_new_link) =
                        (group.len() > 1, link != last_link_id);
                    write_varint(
                        &mut out,
                        profile << 2 | u64::from(has_multiple_clicks) << 1 | u64::from(is_new_link),
                    );
                    if is_new_link {
                        write_varint(&mut out, (link - last_link_id) as u64);
                    }
                    if has_multiple_clicks {
                        write_varint(&mut out, group.len() as u64);
                    }
                    last_link_id = link;
                }
                let coupons = link_keys.iter().map(|&key| key as u32 & NO_COUPON);
                (coupons.filter(|&coupon| coupon != NO_COUPON))
                    .for_each(|coupon| sketch.add_coupon(coupon));
                if !sketch.as_encoded().is_empty() {
                    // The aggregator takes the day from the batch's timestamp.
                    sketches.add_entry(SketchEntry {
                        day: 0,
                        series_id: SeriesId(link),
                        sketch: sketch.as_encoded(),
                    });
                    sketch.clear();
                }
            }
        }
        EncodedBatch {
            counts: out,
            supplement: self.supplement.finish(&sketches.finish()),
        }
    }

    #[inline]
    fn intern_referrer(&mut self, referrer: &mut Referrer, link: LinkId) -> Option<ValueId> {
        match referrer {
            Referrer::Interned(value) => Some(*value),
            Referrer::New(host) if self.hosts.len() < MAX_HOSTS => {
                let host_count = self.host_count_by_link.entry(link).or_default();
                *host_count += 1;
                if *host_count > MAX_HOSTS_PER_LINK {
                    return None;
                }
                let value = self.interner.intern_value((Dimension::Referrer, host));
                self.hosts.insert(std::mem::take(host), value);
                *referrer = Referrer::Interned(value);
                Some(value)
            }
            _ => None,
        }
    }

    #[inline]
    fn intern_profile(&mut self, click: &Click, referrer: Option<ValueId>) -> u32 {
        let agent = click.agent;
        let key = if agent.is_bot || self.omits_dimensions {
            u64::from(agent.is_bot)
        } else {
            let [country_first, country_second] = click.country.map_or([0; 2], |country| country.0);
            let [referrer_low, referrer_high] = referrer
                .map_or(u16::MAX, |value| value as u16)
                .to_le_bytes();
            let (system, device) = (agent.system as u8, agent.device as u8);
            u64::from_le_bytes([
                2,
                agent.browser.0,
                system,
                device,
                country_first,
                country_second,
                referrer_low,
                referrer_high,
            ])
        };
        let existing = self.profiles.get(&key).copied();
        existing.unwrap_or_else(|| self.add_profile(key, click, referrer))
    }

    #[cold]
    fn add_profile(&mut self, key: u64, click: &Click, referrer: Option<ValueId>) -> u32 {
        let (agent, mut values) = (click.agent, Vec::new());
        if !agent.is_bot && !self.omits_dimensions {
            let country = click.country.as_ref();
            let country = country.and_then(|country| str::from_utf8(&country.0).ok());
            let names = [
                (Dimension::Country, country),
                (Dimension::Browser, agent.browser.name()),
                (Dimension::System, agent.system_name()),
                (Dimension::Device, agent.device_name().or(Some(OTHER_LABEL))),
            ];
            let intern = |(dimension, text): (_, Option<_>)| {
                Some(self.interner.intern_value((dimension, text?)))
            };
            values.extend(names.into_iter().filter_map(intern).chain(referrer));
        }
        let out = &mut self.encoded_profiles;
        write_varint(out, (values.len() as u64) << 1 | u64::from(agent.is_bot));
        for value in values {
            write_varint(out, self.dictionary.get_or_insert_index(value));
        }
        let profile = self.profiles.len() as u32;
        self.profiles.insert(key, profile);
        profile
    }
}

/// A distinct combination of client dimension values.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClientProfile {
    pub is_bot: bool,
    length: u8,
    value_indices: [u16; MAX_PROFILE_VALUES],
}

impl ClientProfile {
    /// The indices of its values in the batch's `names`.
    pub fn value_indices(&self) -> impl Iterator<Item = usize> {
        self.value_indices[..self.length.into()]
            .iter()
            .map(|&index| index.into())
    }

    fn decode(input: &mut &[u8], name_count: usize) -> Result<Self, DecodeError> {
        let (header, mut profile) = (read_varint(input)?, Self::default());
        for index in (profile.value_indices.get_mut(..header as usize >> 1)).ok_or(DecodeError)? {
            let parsed_index = u16::try_from(read_varint(input)?).ok();
            *index = parsed_index
                .filter(|&index| usize::from(index) < name_count)
                .ok_or(DecodeError)?;
        }
        (profile.is_bot, profile.length) = (header & 1 == 1, header as u8 >> 1);
        Ok(profile)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct BatchEntry {
    pub link: LinkId,
    pub profile: ClientProfile,
    pub clicks: u32,
}

/// Decodes a batch's entries in link id order.
pub struct BatchReader<'a> {
    pub timestamp: Millis,
    pub names: Vec<DimensionValue<'a>>,
    profiles: Vec<ClientProfile>,
    remaining: &'a [u8],
    last_link_id: LinkId,
}

impl<'a> BatchReader<'a> {
    pub fn new(batch: &'a [u8]) -> Result<Self, DecodeError> {
        let mut remaining = batch.strip_prefix(&[VERSION]).ok_or(DecodeError)?;
        let timestamp = read_varint(&mut remaining)? as Millis;
        let names = Dictionary::decode(&mut remaining)?;
        let profiles = (0..read_varint(&mut remaining)?)
            .map(|_| ClientProfile::decode(&mut remaining, names.len()));
        Ok(Self {
            profiles: profiles.collect::<Result<_, _>>()?,
            timestamp,
            names,
            remaining,
            last_link_id: 0,
        })
    }

    #[inline]
    pub fn next_entry(&mut self) -> Result<Option<BatchEntry>, DecodeError> {
        if self.remaining.is_empty() {
            return Ok(None);
        }
        let header = read_varint(&mut self.remaining)?;
        if header & 1 != 0 {
            let id_delta = read_varint(&mut self.remaining)?;
            self.last_link_id = self
                .last_link_id
                .checked_add_unsigned(id_delta)
                .ok_or(DecodeError)?;
        }
        let clicks = match header & 2 {
            0 => 1,
            _ => read_varint(&mut self.remaining)?
                .try_into()
                .or(Err(DecodeError))?,
        };
        Ok(Some(BatchEntry {
            link: self.last_link_id,
            profile: *self.profiles.get(header as usize >> 2).ok_or(DecodeError)?,
            clicks,
        }))
    }
}
