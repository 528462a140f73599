//! No bytes from another host make the control link's decoder panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    jumar::internals::decode_control_frames(bytes);
});
