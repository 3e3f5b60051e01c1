//! Parses a client's preferred language.

/// Further entries in the header are ignored.
const MAX_LANGUAGES: usize = 16;

/// Returns the first language tag with the highest weight in an `Accept-Language` header.
pub fn parse_preferred_language(header: &[u8]) -> Option<&[u8]> {
    let (mut best_tag, mut best_weight) = (None, 0.0);
    for entry in header.split(|&byte| byte == b',').take(MAX_LANGUAGES) {
        let mut parts = entry
            .splitn(2, |&byte| byte == b';')
            .map(<[u8]>::trim_ascii);
        let Some(tag) = parts.next().filter(|tag| !matches!(tag, [] | [b'*'])) else {
            continue;
        };
        let Some(weight) = parts.next() else {
            return Some(tag);
        };
        if let Some(weight) = parse_weight(weight).filter(|&weight| weight > best_weight) {
            (best_tag, best_weight) = (Some(tag), weight);
        }
        if best_weight >= 1.0 {
            break;
        }
    }
    best_tag
}

fn parse_weight(text: &[u8]) -> Option<f32> {
    let [b'q' | b'Q', b'=', number @ ..] = text else {
        return None;
    };
    str::from_utf8(number).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn language_is_selected_by_weight_then_order() {
        for (header, expected) in [
            ("de-AT,de;q=0.9,en;q=0.8", Some("de-AT")),
            ("en;q=0.5, fr ; q=0.8, it;q=0.8", Some("fr")),
            ("en;q=1.0,fr", Some("en")),
            ("*, en;q=0", None),
            ("", None),
        ] {
            assert_eq!(
                parse_preferred_language(header.as_bytes()),
                expected.map(str::as_bytes),
                "{header}"
            );
        }
    }
}
