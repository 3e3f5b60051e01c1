//! Spool segments: every byte is in a frame or counted as corrupt, truncation loses no earlier
//! frame, and a frame with a flipped bit is never uploaded.
#![no_main]

use carom::clicks::ingest::spool_segment::{Frame, decode_frames};

fn read_valid_frames(file: &[u8]) -> Vec<Vec<u8>> {
    let (frames, damaged_bytes) = decode_frames(file);
    let valid_frames: Vec<_> = frames.iter().map(Frame::encode).collect();
    assert_eq!(valid_frames.concat().len() + damaged_bytes, file.len());
    valid_frames
}

libfuzzer_sys::fuzz_target!(|input: (u16, &[u8])| {
    let (bit_index, bytes) = (usize::from(input.0), input.1);
    let batches = (1..).zip(bytes.splitn(8, |&byte| byte == b'\n'));
    let encode_frame = |(number, batch)| {
        Frame {
            sequence: number,
            clicks: 1,
            batch,
        }
        .encode()
    };
    let written_frames: Vec<_> = batches.map(encode_frame).collect();
    let mut file = written_frames.concat();
    assert_eq!(read_valid_frames(&file), written_frames);
    assert!(read_valid_frames(&[&file, bytes].concat()).starts_with(&written_frames));

    let byte_index = bit_index / 8 % file.len();
    assert!(written_frames.starts_with(&read_valid_frames(&file[..byte_index])));
    file[byte_index] ^= 1 << (bit_index % 8);
    let remaining_frames = read_valid_frames(&file);
    assert!(
        written_frames
            .iter()
            .any(|frame| !remaining_frames.contains(frame))
    );
});
