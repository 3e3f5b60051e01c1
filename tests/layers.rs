//! Checks the dependency rules of the source tree against the layers that `src/lib.rs` declares.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Maps each top-level module to the number in the `// Layer N:` comment above it.
fn read_layers() -> BTreeMap<&'static str, u32> {
    let (mut layers, mut current_layer) = (BTreeMap::new(), None);
    for line in include_str!("../src/lib.rs").lines() {
        if let Some(heading) = line.strip_prefix("// Layer ") {
            current_layer = heading.split(':').next().unwrap().parse().ok();
        } else if let Some(name) = line.trim_start_matches("pub ").strip_prefix("mod ") {
            let layer = current_layer.expect("a module precedes the first layer comment");
            layers.insert(name.trim_end_matches(';'), layer);
        }
    }
    layers
}

/// Returns the path and the code, without comment lines, of each Rust file of the module at `path`.
fn read_module_files(path: &Path) -> Vec<(PathBuf, String)> {
    let mut files = Vec::new();
    let file_path = path.with_extension("rs");
    if let Ok(text) = fs::read_to_string(&file_path) {
        let code_lines = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        files.push((file_path, code_lines.collect::<Vec<_>>().join("\n")));
    }
    for entry in fs::read_dir(path).into_iter().flatten() {
        files.extend(read_module_files(&entry.unwrap().path()));
    }
    files
}

fn is_separator(character: char) -> bool {
    !character.is_alphanumeric() && character != '_'
}

/// Returns the first segment of each path in `code` that starts with `prefix`, including each
/// member of a `{...}` group.
fn find_path_roots<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut roots = Vec::new();
    for suffix in code.split(prefix).skip(1) {
        let mut add_root =
            |index: usize| roots.extend(suffix[index..].trim_start().split(is_separator).next());
        add_root(0);
        let mut depth = 0;
        for (index, character) in suffix.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (..=0, _) => break,
                (1, '{' | ',') => add_root(index + 1),
                _ => {}
            }
        }
    }
    roots.retain(|root| !root.is_empty());
    roots
}

#[test]
fn path_roots_include_group_members_and_inline_paths() {
    let code = "use crate::{\n a::{b, c},\n d,\n};\nfn f() { crate::e::g(h, i) }";
    assert_eq!(find_path_roots(code, "crate::"), ["a", "d", "e"]);
}

#[test]
fn modules_import_only_lower_layers() {
    let (layers, mut violations) = (read_layers(), Vec::new());
    assert!(layers["cli"] > layers["model"]);
    for (&module, layer) in &layers {
        let files = read_module_files(&Path::new(SOURCE_DIRECTORY).join(module));
        assert!(!files.is_empty(), "no source file for module {module}");
        for (path, code) in files {
            // The number of `super::` segments that lead from this file to the crate root.
            let depth = path.strip_prefix(SOURCE_DIRECTORY).unwrap().iter().count()
                - usize::from(path.ends_with("mod.rs"));
            for prefix in ["crate::", &"super::".repeat(depth)] {
                for root in find_path_roots(&code, prefix) {
                    if root != module && layers.get(root).is_some_and(|other| other >= layer) {
                        violations.push(format!("{} imports {root}", path.display()));
                    }
                }
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn only_cli_names_clap() {
    let is_clap_crate = |word: &str| word == "clap" || word.starts_with("clap_");
    let source_directory = Path::new(SOURCE_DIRECTORY);
    let (cli_paths, violations): (Vec<_>, Vec<_>) = read_module_files(source_directory)
        .into_iter()
        .filter(|(_, code)| code.split(is_separator).any(is_clap_crate))
        .map(|(path, _)| path)
        .partition(|path| path.starts_with(source_directory.join("cli")));
    assert!(!cli_paths.is_empty());
    assert!(violations.is_empty(), "{violations:#?}");
}
