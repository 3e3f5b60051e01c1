//! The server side of HTTP/2 (RFC 9113) and HPACK (RFC 7541): parses frames and header blocks, and
//! serializes responses. `engine::http2` has the state of connections and streams.
//!
//! Nothing here does I/O or reads a clock. There is no push, no priority and no `Upgrade: h2c`.

mod field;
pub(super) mod frame;
mod frame_reader;
mod hpack;
mod huffman;
pub mod limits;
mod request;
mod response_encoder;
mod static_table;

pub(super) use self::field::{Field, FieldList};
pub(super) use self::frame_reader::{FrameReader, PREFACE};
pub(super) use self::hpack::{DecodedBlock, DecodedFields, HpackDecoder};
pub(super) use self::request::{HeadError, get_response_options, is_valid_trailer, parse_fields};
pub(super) use self::response_encoder::ResponseEncoder;
