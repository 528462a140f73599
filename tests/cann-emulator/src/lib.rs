//! A strict host emulator of the CANN calls that Jumar makes.
