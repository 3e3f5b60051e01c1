//! A pipeline of commands in wire format, in one buffer with no per-command allocation.

use redis::Cmd;

#[derive(Default)]
pub(super) struct Pipeline<'a> {
    bytes: Vec<u8>,
    /// For each command, its cluster routing key and its end offset in `bytes`.
    commands: Vec<(&'a [u8], usize)>,
    scratch: Cmd,
}

impl<'a> Pipeline<'a> {
    pub(super) fn push(&mut self, key: &'a [u8], build_command: impl FnOnce(&mut Cmd) -> &mut Cmd) {
        self.scratch.clear();
        build_command(&mut self.scratch).write_packed_command(&mut self.bytes);
        self.commands.push((key, self.bytes.len()));
    }

    pub(super) fn len(&self) -> usize {
        self.commands.len()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn get_key(&self, index: usize) -> &[u8] {
        self.commands[index].0
    }

    pub(super) fn get_command(&self, index: usize) -> &[u8] {
        let start = index
            .checked_sub(1)
            .map_or(0, |previous_index| self.commands[previous_index].1);
        &self.bytes[start..self.commands[index].1]
    }
}
