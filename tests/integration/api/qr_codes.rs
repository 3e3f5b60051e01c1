//! Generated QR codes are verified with a decoder.

use std::io::Cursor;

use serde_json::json;

use super::url_encode;
use crate::support::Node;
use crate::support::helpers::*;

/// The side length of a square image in pixels, and whether each pixel is dark.
type Image = (usize, Vec<bool>);

fn decode_png(file: &[u8]) -> Image {
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(png::Transformations::EXPAND);
    let mut reader = decoder.read_info().unwrap();
    let mut gray_pixels = vec![0; reader.output_buffer_size().unwrap()];
    let side_length = reader.next_frame(&mut gray_pixels).unwrap().width as usize;
    (
        side_length,
        gray_pixels
            .iter()
            .map(|&gray_level| gray_level == 0)
            .collect(),
    )
}

/// Rasterizes the SVG paths in order. Each is a sequence of rectangles, `M{x}
/// {y}h{width}v{height}…z`.
fn rasterize_svg(file: &[u8]) -> Image {
    let svg = str::from_utf8(file).unwrap();
    let get_attribute = |element: &str, name| {
        let (_, value_start) = element.split_once(&format!(" {name}=\"")).unwrap();
        value_start.split('"').next().unwrap().to_owned()
    };
    let side_length: usize = get_attribute(svg, "width").parse().unwrap();
    let mut dark_pixels = vec![true; side_length * side_length];
    for path in svg.split("<path").skip(1) {
        let is_dark = get_attribute(path, "fill") == "#000";
        for rectangle in get_attribute(path, "d").split_terminator('z') {
            let mut numbers = rectangle[1..].split([' ', 'h', 'v', 'H']);
            let [x, y, width, height]: [usize; 4] =
                [(); 4].map(|()| numbers.next().unwrap().parse().unwrap());
            (y..y + height).for_each(|y| dark_pixels[y * side_length + x..][..width].fill(is_dark));
        }
    }
    (side_length, dark_pixels)
}

fn decode_qr_code((side_length, dark_pixels): &Image) -> String {
    let mut image = rqrr::PreparedImage::prepare_from_bitmap(*side_length, *side_length, |x, y| {
        dark_pixels[y * side_length + x]
    });
    image.detect_grids()[0].decode().unwrap().1
}

#[test]
fn svg_and_png_decode_to_short_url() {
    let node = Node::start();
    let api = node.api_client();
    let domain = json!({ "host": "go.example.org" });
    api.post("/api/v1/domains", &domain).expect_status(201);
    for (alias, query, size) in [
        ("a", "", 512),
        ("docs/🍊", "size=150&domain=go.example.org", 150),
        (&"한".repeat(85), "size=400", 400),
    ] {
        let domain = query.split_once("domain=").map(|(_, host)| host);
        let link = json!({ "url": make_target("x"), "alias": alias, "domain": domain });
        let link = api.post(URLS_PATH, &link).expect_status(201).json();
        let path = format!("{URLS_PATH}/{}/qr?{query}", url_encode(alias));
        let [svg, png] = ["", "&format=png"].map(|format_parameter| {
            api.get(&format!("{path}{format_parameter}"))
                .expect_status(200)
        });
        assert_eq!(svg.header("content-type"), Some("image/svg+xml"));
        assert_eq!(png.header("content-type"), Some("image/png"));
        for image in [rasterize_svg(&svg.body), decode_png(&png.body)] {
            assert_eq!(decode_qr_code(&image), link["shortUrl"]);
            assert!((size..size * 3 / 2).contains(&image.0), "{}", image.0);
        }
    }
    for query in ["format=gif", "size=63", "size=4097"] {
        let response = api.get(&format!("{URLS_PATH}/a/qr?{query}"));
        assert_problem(response, 400, query.split('=').next());
    }
    assert_problem(api.get(&format!("{URLS_PATH}/b/qr")), 404, None);
}
