//! Detects `..` segments in request text that is about to be inserted into a target's path.

use memchr::memchr;
use percent_encoding::percent_decode;

/// Servers differ in how many times they percent-decode a path.
const MAX_DECODE_PASSES: usize = 3;

/// Reuses its buffers, so that a check does not allocate.
#[derive(Default)]
pub struct TraversalDetector {
    /// A path, and the result of percent-decoding it once more.
    decode_buffers: [Vec<u8>; 2],
}

impl TraversalDetector {
    /// Whether some server would read a segment of this path as `..`.
    #[inline]
    pub fn has_path_traversal(&mut self, path: &[u8]) -> bool {
        if memchr(b'%', path).is_none() {
            return memchr(b'.', path).is_some() && has_parent_segment(path);
        }
        let [current_path, decoded] = &mut self.decode_buffers;
        path.clone_into(current_path);
        for _ in 0..=MAX_DECODE_PASSES {
            if has_parent_segment(current_path) {
                break;
            }
            decoded.clear();
            decoded.extend(percent_decode(current_path));
            if decoded.len() == current_path.len() {
                return false;
            }
            current_path.clone_from(decoded);
        }
        true
    }
}

fn has_parent_segment(path: &[u8]) -> bool {
    let is_parent = |segment: &[u8]| {
        let name = segment
            .split(|byte| b";?#\0".contains(byte))
            .next()
            .unwrap_or_default();
        name.trim_ascii() == b".."
    };
    path.split(|byte| b"/\\".contains(byte)).any(is_parent)
}
