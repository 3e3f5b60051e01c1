//! `carom completions`.

use std::io::{self, Write};

use clap_complete::Shell;

use super::CommandResult;

/// Print a shell completion script
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom completions bash > ~/.local/share/bash-completion/completions/carom
  carom completions fish > ~/.config/fish/completions/carom.fish")]
pub struct Args {
    /// The shell to generate the script for
    shell: Shell,
}

pub fn run(args: &Args) -> CommandResult {
    // Buffered, because `clap_complete::generate` panics on a write error.
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut super::build_command(),
        "carom",
        &mut script,
    );
    Ok(io::stdout().write_all(&script)?)
}
