//! Splits a target into literal text and variables. Each format supplies its variable syntax.

use crate::redirect_map::TargetPart;

/// A variable and its length in bytes.
pub type Variable = (TargetPart<'static>, usize);

/// Calls `parse_variable` with the text from each of `sigils` on. `None` keeps the sigil literal.
pub fn parse_template(
    text: &str,
    sigils: &[char],
    mut parse_variable: impl FnMut(&str) -> Result<Option<Variable>, String>,
) -> Result<Vec<TargetPart<'static>>, String> {
    let (mut parts, mut remainder) = (Vec::new(), text);
    while let Some(start) = remainder.find(sigils) {
        push_literal(&mut parts, &remainder[..start]);
        remainder = &remainder[start..];
        let variable = parse_variable(remainder)?;
        let length = variable.as_ref().map_or(1, |(_, length)| *length);
        match variable {
            Some((TargetPart::Literal(literal), _)) => push_literal(&mut parts, &literal),
            Some((part, _)) => parts.push(part),
            None => push_literal(&mut parts, &remainder[..1]),
        }
        remainder = &remainder[length..];
    }
    push_literal(&mut parts, remainder);
    Ok(parts)
}

fn push_literal(parts: &mut Vec<TargetPart<'static>>, text: &str) {
    match parts.last_mut() {
        Some(TargetPart::Literal(literal)) => literal.to_mut().push_str(text),
        _ if text.is_empty() => {}
        _ => parts.push(TargetPart::Literal(text.to_owned().into())),
    }
}

/// Parses the one-digit group number after the sigil that starts `text`, as in `$1`.
pub fn parse_group_reference(text: &str) -> Option<Variable> {
    let digit = text
        .as_bytes()
        .get(1)
        .filter(|byte| byte.is_ascii_digit())?;
    Some((TargetPart::Capture(digit - b'0'), 2))
}

/// Parses a target whose only variables are group references such as `$1`.
pub fn parse_group_target(text: &str, sigil: char) -> Result<Vec<TargetPart<'static>>, String> {
    parse_template(text, &[sigil], |text| Ok(parse_group_reference(text)))
}

/// Makes `target` relative if its origin is the request's own, which its product writes as one of
/// `schemes`, `://` and one of `hosts`.
pub fn strip_request_origin<'a>(target: &'a str, schemes: &[&str], hosts: &[&str]) -> &'a str {
    let path = target.split_once("://").and_then(|(scheme, address)| {
        let path = hosts.iter().find_map(|host| address.strip_prefix(host))?;
        let is_boundary = path.is_empty() || path.starts_with(['/', '$', '%']);
        (schemes.contains(&scheme) && is_boundary).then_some(path)
    });
    match path {
        Some("") => "/",
        path => path.unwrap_or(target),
    }
}
