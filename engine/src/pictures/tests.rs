//! Pixels and sizes against transformers', from the fixture `pictures`, and files that are no good.

use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use jumar_models::{Location, read_json};
use serde_json::from_value;

use super::source::Problem;
use super::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

fn file(name: &str) -> Vec<u8> {
    std::fs::read(fixture("pictures").join(name)).unwrap()
}

fn expected(part: &str) -> Value {
    read_json::<Value>(&fixture("pictures/expected.json")).unwrap()[part].take()
}

fn decode(file: &[u8]) -> Result<Box<[u8]>, Problem> {
    pixels::decode(file, pixels::measure(file)?, [8, 8], [255; 3])
}

#[test]
fn every_form_of_file_gives_the_pixels_that_transformers_gives() {
    let preprocessor = Preprocessor::read(&Location::Folder(fixture("vision/qwen3-vl"))).unwrap();
    let mut errors = Vec::new();
    for (name, expected) in expected("files").as_object().unwrap() {
        let file = file(name);
        let size = pixels::measure(&file).unwrap();
        let wanted = preprocessor.picture_size(size).unwrap();
        assert_eq!(expected["size"], Value::from(wanted), "{name}");
        let found = pixels::decode(&file, size, wanted, [255; 3]).unwrap();
        let expected = BASE64_STANDARD.decode(expected["pixels"].as_str().unwrap()).unwrap();
        let worst = found.iter().zip(&expected).map(|(found, expected)| found.abs_diff(*expected)).max().unwrap();
        // Decoders of JPEG may round differently, and so may resizers.
        errors.push((name.clone(), worst));
    }
    assert!(errors.len() > 20 && errors.iter().all(|&(_, worst)| worst <= 2), "{errors:?}");
}

#[test]
fn sizes_are_those_that_transformers_gives() {
    let preprocessor = Preprocessor::default();
    for [width, height, frames, expected @ ..] in from_value::<Vec<[usize; 5]>>(expected("sizes")).unwrap() {
        let size = [width, height];
        let found = if frames == 0 { preprocessor.picture_size(size) } else { preprocessor.frame_size(size, frames) };
        assert_eq!(found, Some(expected), "{size:?} in {frames} frames");
    }
}

#[test]
fn a_file_that_is_cut_in_its_pixels_is_refused() {
    for name in ["rgb.png", "rgb.bmp", "lossless.webp", "baseline.jpg", "subsampled.jpg", "turned.jpg"] {
        let file = file(name);
        assert!(decode(&file).is_ok(), "{name}");
        for cut in (0..file.len() - 30).step_by(7) {
            assert!(decode(&file[..cut]).is_err(), "{name} was taken with {cut} bytes");
        }
    }
    let trailed = [file("baseline.jpg"), vec![0xff, 0xda, 1, 2]].concat();
    assert_eq!(decode(&trailed), decode(&file("baseline.jpg")));
}
