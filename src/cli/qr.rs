//! `carom qr`.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use clap::ValueEnum;
use qrcode::QrCode;
use qrcode::render::unicode::Dense1x2;

use super::backend_args::BackendArgs;
use super::error::UsageError;
use super::link_reference::LinkReference;
use super::{CommandResult, link_backend};
use crate::service::QrFormat;

/// QR scanners need dark modules on a light background, regardless of the terminal's color scheme.
const BLACK_ON_WHITE: &str = "\x1b[30;107m";
const RESET_COLORS: &str = "\x1b[0m";

/// Draw a link's QR code in the terminal, or write it as an image
#[derive(clap::Args)]
#[group(id = "qr")]
#[command(after_help = "Examples:
  carom qr sale
  carom qr sale --output sale.png --size 1024
  carom qr sale > sale.svg")]
pub struct Args {
    /// The link's code or short URL
    code: String,

    #[command(flatten)]
    link_reference: LinkReference,

    /// The file to write [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The image format [default: from the file extension; text on a terminal; otherwise svg]
    #[arg(long)]
    format: Option<OutputFormat>,

    /// The image width, from 64 to 4096 [default: 512]
    #[arg(long, value_name = "PIXELS")]
    size: Option<u32>,

    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum OutputFormat {
    Svg,
    Png,
    Text,
}

pub fn run(args: &Args) -> CommandResult {
    let is_terminal = args.output.is_none() && io::stdout().is_terminal();
    let format = match (args.format, &args.output) {
        (Some(OutputFormat::Png), _) if is_terminal => {
            return Err(UsageError("a terminal cannot show a PNG: give --output".into()).into());
        }
        (Some(format), _) => format,
        (None, Some(file)) => OutputFormat::from_str(
            &file.extension().unwrap_or_default().to_string_lossy(),
            true,
        )
        .map_err(|_| UsageError("--output needs the extension .svg or .png, or --format".into()))?,
        (None, None) if is_terminal => OutputFormat::Text,
        (None, None) => OutputFormat::Svg,
    };
    let backend = link_backend::open_without_policy(&args.backend)?;
    let selector = args.link_reference.parse_selector(&args.code);
    let render_image = |format| backend.render_qr_code(&selector, format, args.size);
    let image = match format {
        OutputFormat::Svg => render_image(QrFormat::Svg)?,
        OutputFormat::Png => render_image(QrFormat::Png)?,
        OutputFormat::Text => {
            let short_url = link_backend::parse_short_url(&backend.get_link(&selector)?)?;
            let rendered_text = QrCode::new(short_url)
                .map_err(|_| "the short URL is too long for a QR code")?
                .render::<Dense1x2>()
                .build();
            let format_line = |line| match is_terminal {
                true => format!("{BLACK_ON_WHITE}{line}{RESET_COLORS}\n"),
                false => format!("{line}\n"),
            };
            String::from_iter(rendered_text.lines().map(format_line)).into_bytes()
        }
    };
    match &args.output {
        Some(file) => fs::write(file, image)
            .map_err(|error| format!("cannot write {}: {error}", file.display()))?,
        None => io::stdout().write_all(&image)?,
    }
    Ok(())
}
