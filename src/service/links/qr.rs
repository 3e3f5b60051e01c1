//! Renders a link's short URL as a QR code, black on white, with the quiet zone that scanners need.

use qrcode::render::svg;
use qrcode::{Color, EcLevel, QrCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::Link;
use crate::service::{Error, LinkService, Result};

const MARGIN_MODULES: usize = 4;
const DEFAULT_SIZE_PIXELS: u32 = 512;
const SIZE_RANGE_PIXELS: std::ops::RangeInclusive<u32> = 64..=4096;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum QrFormat {
    #[default]
    Svg,
    Png,
}

impl QrFormat {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Svg => "image/svg+xml",
            Self::Png => "image/png",
        }
    }
}

impl LinkService {
    /// The image is `size` pixels wide, rounded up so that each module is a whole number of pixels.
    pub fn render_qr_code(
        &self,
        link: &Link,
        format: QrFormat,
        size: Option<u32>,
    ) -> Result<Vec<u8>> {
        let size = size.unwrap_or(DEFAULT_SIZE_PIXELS);
        if !SIZE_RANGE_PIXELS.contains(&size) {
            let reason = format!(
                "must be from {} to {}",
                SIZE_RANGE_PIXELS.start(),
                SIZE_RANGE_PIXELS.end()
            );
            return Err(Error::invalid_field("size", reason));
        }
        let code =
            QrCode::with_error_correction_level(self.targets.build_short_url(link), EcLevel::M)
                .map_err(|_| {
                    Error::invalid_field("code", "has a short URL too long for a QR code")
                })?;
        let scale = size.div_ceil((code.width() + 2 * MARGIN_MODULES) as u32);
        Ok(match format {
            QrFormat::Svg => {
                let mut image = code.render::<svg::Color>();
                image.module_dimensions(scale, scale).build().into_bytes()
            }
            QrFormat::Png => encode_png(&code, scale as usize)
                .expect("encoding a square bitmap to memory cannot fail"),
        })
    }
}

/// Encodes one bit per pixel, where 1 is white.
fn encode_png(code: &QrCode, scale: usize) -> Result<Vec<u8>, png::EncodingError> {
    let side_pixels = (code.width() + 2 * MARGIN_MODULES) * scale;
    let blank_row = vec![0xff_u8; side_pixels.div_ceil(8)];
    let margin = blank_row.repeat(MARGIN_MODULES * scale);
    let mut pixels = margin.clone();
    for modules in code.to_colors().chunks(code.width()) {
        let mut row = blank_row.clone();
        let is_dark = |x: &usize| modules[x / scale] == Color::Dark;
        for x in (0..modules.len() * scale).filter(is_dark) {
            let x = x + MARGIN_MODULES * scale;
            row[x / 8] &= !(0x80 >> (x % 8));
        }
        pixels.extend(row.repeat(scale));
    }
    pixels.extend(margin);
    let mut png_bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut png_bytes, side_pixels as u32, side_pixels as u32);
    encoder.set_depth(png::BitDepth::One);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    writer.finish()?;
    Ok(png_bytes)
}
