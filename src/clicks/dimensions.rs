//! The dimension values by which clicks are broken down, such as the country "DE".
//!
//! Each batch and segment encodes its values in its own dictionary. There is no global table of
//! values, so forged referrers cannot fill one.

use std::rc::Rc;

use foldhash::HashMap;

use super::varint::{DecodeError, read_bytes, read_varint, write_bytes, write_varint};

/// The label of a request without a referrer.
pub const DIRECT_LABEL: &str = "(direct)";
pub const OTHER_LABEL: &str = "(other)";

/// The discriminants are persisted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Referrer = 0,
    Country = 1,
    Browser = 2,
    System = 3,
    /// Every human click has a device value until its dimensions expire.
    Device = 4,
    /// In a rollup, the most clicked links, by id.
    Link = 5,
    /// In the target series of a link with rules, the selected URL.
    Target = 6,
}

impl Dimension {
    pub const ALL: [Self; 7] = [
        Self::Referrer,
        Self::Country,
        Self::Browser,
        Self::System,
        Self::Device,
        Self::Link,
        Self::Target,
    ];

    /// Whether the dimension describes the client, and therefore expires.
    pub fn describes_client(self) -> bool {
        !matches!(self, Self::Link | Self::Target)
    }
}

pub type DimensionValue<'a> = (Dimension, &'a str);

/// A dimension value's id in a [`ValueInterner`].
pub type ValueId = u32;

/// Assigns ids to dimension values for the duration of one operation.
#[derive(Default)]
pub struct ValueInterner {
    names: Vec<(Dimension, Rc<str>)>,
    ids_by_text: [HashMap<Rc<str>, ValueId>; Dimension::ALL.len()],
}

impl ValueInterner {
    pub fn intern_value(&mut self, (dimension, text): DimensionValue) -> ValueId {
        let ids_by_text = &mut self.ids_by_text[dimension as usize];
        ids_by_text.get(text).copied().unwrap_or_else(|| {
            let (text, value_id) = (Rc::<str>::from(text), self.names.len() as ValueId);
            ids_by_text.insert(Rc::clone(&text), value_id);
            self.names.push((dimension, text));
            value_id
        })
    }

    pub fn intern_all(&mut self, names: &[DimensionValue]) -> Vec<ValueId> {
        names.iter().map(|&name| self.intern_value(name)).collect()
    }

    #[inline]
    pub fn resolve_id(&self, value_id: ValueId) -> DimensionValue<'_> {
        let (dimension, text) = &self.names[value_id as usize];
        (*dimension, text)
    }
}

/// The values used by one batch or segment, indexed from zero so that most indices encode as one
/// byte.
#[derive(Default)]
pub struct Dictionary {
    used_values: Vec<ValueId>,
    indices: Vec<Option<u32>>,
}

impl Dictionary {
    #[inline]
    pub fn get_or_insert_index(&mut self, value_id: ValueId) -> u64 {
        if self.indices.len() <= value_id as usize {
            self.indices.resize(value_id as usize + 1, None);
        }
        let index = self.indices[value_id as usize].get_or_insert_with(|| {
            self.used_values.push(value_id);
            self.used_values.len() as u32 - 1
        });
        u64::from(*index)
    }

    /// Encodes the value count, then each value's dimension and text, and resets the dictionary.
    pub fn finish(&mut self, interner: &ValueInterner, out: &mut Vec<u8>) {
        write_varint(out, self.used_values.len() as u64);
        for value_id in self.used_values.drain(..) {
            let (dimension, text) = interner.resolve_id(value_id);
            write_varint(out, dimension as u64);
            write_bytes(out, text.as_bytes());
            self.indices[value_id as usize] = None;
        }
    }

    pub fn decode<'a>(input: &mut &'a [u8]) -> Result<Vec<DimensionValue<'a>>, DecodeError> {
        (0..read_varint(input)?)
            .map(|_| {
                let dimension = Dimension::ALL.get(read_varint(input)? as usize);
                let text = str::from_utf8(read_bytes(input)?).ok();
                dimension.copied().zip(text).ok_or(DecodeError)
            })
            .collect()
    }
}
