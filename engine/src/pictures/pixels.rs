//! From a picture's file to its pixels: upright, opaque and resized, as transformers makes them.

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fast_image_resize::images::Image;
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{ColorType, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::source::Problem;

/// What a decoder may allocate for what is not pixels, such as a compressed colour profile.
const METADATA_BYTES: u64 = 32 << 20;
/// Four channels of 16 bits.
const MAX_PIXEL_BYTES: u64 = 8;

/// The width and the height of a picture once it is upright. Only its header is read.
pub(super) fn measure(file: &[u8]) -> Result<[usize; 2], Problem> {
    contained(|| {
        let mut decoder = open(file, 0)?;
        Ok(Layout::of(&mut decoder).upright_size())
    })
}

/// The red, green and blue of a picture that was [measured](measure) as `size`, resized to `wanted`. Of an animation
/// it gives the first frame.
pub(super) fn decode(
    file: &[u8],
    size: [usize; 2],
    wanted: [usize; 2],
    background: [u8; 3],
) -> Result<Box<[u8]>, Problem> {
    contained(|| {
        if file.starts_with(&[0xff, 0xd8]) && !is_whole_jpeg(file) {
            return Err("is cut short".into());
        }
        let mut decoder = open(file, (size[0] * size[1]) as u64)?;
        let layout = Layout::of(&mut decoder);
        let mut stored = vec![0; decoder.total_bytes() as usize];
        decoder.read_image(&mut stored).map_err(problem)?;
        let upright = layout.upright(&stored, background);
        drop(stored);
        let resized = resize(resize(upright, halfway(size, wanted)), wanted);
        Ok(resized.buffer().as_chunks().0.iter().flat_map(|&[red, green, blue, _]| [red, green, blue]).collect())
    })
}

/// A decoder that panics on a file fails only that file's request.
fn contained<T>(work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Problem> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("is malformed".into()))
}

fn open(file: &[u8], pixels: u64) -> Result<impl ImageDecoder, Problem> {
    let format = image::guess_format(file).ok().filter(ImageFormat::reading_enabled);
    let mut reader =
        ImageReader::with_format(Cursor::new(file), format.ok_or("is not in PNG, JPEG, WebP, GIF or BMP")?);
    let mut limits = Limits::default();
    limits.max_alloc = Some(METADATA_BYTES + MAX_PIXEL_BYTES * pixels);
    reader.limits(limits);
    reader.into_decoder().map_err(problem)
}

fn problem(error: ImageError) -> Problem {
    Problem::Other(format!("cannot be decoded: {:.200}", error.to_string().trim()))
}

/// Whether the marker of its end follows its first scan. The decoder would fill what is missing with grey.
fn is_whole_jpeg(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    loop {
        rest = match *rest {
            [0xff, 0xda, ..] => return rest.windows(2).any(|marker| marker == [0xff, 0xd9]),
            // A segment may hold a thumbnail, with markers of its own.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

/// How a decoder gives a picture's pixels.
struct Layout {
    width: usize,
    height: usize,
    color: ColorType,
    /// To stand upright, it has its rows and columns exchanged, and then each of them reversed or not.
    transposed: bool,
    mirrored: bool,
    upside_down: bool,
}

impl Layout {
    fn of(decoder: &mut impl ImageDecoder) -> Self {
        // Browsers show a picture with broken EXIF data as it is stored.
        let exif = decoder.orientation().unwrap_or(Orientation::NoTransforms).to_exif();
        let (width, height) = decoder.dimensions();
        Self {
            width: width as usize,
            height: height as usize,
            color: decoder.color_type(),
            transposed: exif >= 5,
            mirrored: matches!(exif, 2 | 3 | 6 | 7),
            upside_down: matches!(exif, 3 | 4 | 7 | 8),
        }
    }

    fn upright_size(&self) -> [usize; 2] {
        if self.transposed { [self.height, self.width] } else { [self.width, self.height] }
    }

    /// It has a fourth byte for each pixel, as the resizer is built for that form alone.
    fn upright(&self, stored: &[u8], background: [u8; 3]) -> Image<'static> {
        let [width, height] = self.upright_size();
        let pixel_bytes = usize::from(self.color.bytes_per_pixel());
        let channels = usize::from(self.color.channel_count());
        let depth = pixel_bytes / channels;
        let high_byte = if cfg!(target_endian = "little") { depth - 1 } else { 0 };
        let colors = if self.color.has_color() { [0, 1, 2] } else { [0; 3] };
        let alpha = self.color.has_alpha().then_some(channels - 1);

        let mut upright = Image::new(width as u32, height as u32, PixelType::U8x4);
        for (y, row) in upright.buffer_mut().chunks_exact_mut(4 * width).enumerate() {
            let y = if self.upside_down { height - 1 - y } else { y };
            for (x, pixel) in row.chunks_exact_mut(4).enumerate() {
                let x = if self.mirrored { width - 1 - x } else { x };
                let index = if self.transposed { x * self.width + y } else { y * self.width + x };
                let channel = |channel: usize| u32::from(stored[index * pixel_bytes + channel * depth + high_byte]);
                let alpha = alpha.map_or(255, channel);
                for ((out, color), behind) in pixel.iter_mut().zip(colors).zip(background) {
                    *out = ((channel(color) * alpha + u32::from(behind) * (255 - alpha) + 127) / 255) as u8;
                }
            }
        }
        upright
    }
}

/// The size between the two passes of a resizing. Each rounds to bytes, so their order shows: torch changes the width
/// first, and the library would not.
///
/// A video's frames all take the shape of the first. A tall one that is made wide would have both long sides at once,
/// and so its height goes first.
fn halfway([width, height]: [usize; 2], [new_width, new_height]: [usize; 2]) -> [usize; 2] {
    let swells = new_width > 2 * width && height > 2 * new_height;
    if swells { [width, new_height] } else { [new_width, height] }
}

fn resize(image: Image<'static>, [width, height]: [usize; 2]) -> Image<'static> {
    if [image.width(), image.height()] == [width as u32, height as u32] {
        return image;
    }
    // Catmull-Rom is the filter that Pillow calls bicubic.
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom)).use_alpha(false);
    let mut resized = Image::new(width as u32, height as u32, PixelType::U8x4);
    Resizer::new().resize(&image, &mut resized, &options).expect("both have the same type of pixel");
    resized
}

#[cfg(test)]
mod tests {
    use super::halfway;

    #[test]
    fn a_frame_of_another_shape_does_not_swell_while_it_is_resized() {
        let tall = [570, 114_000];
        let wide = [49_920, 256];
        assert_eq!(halfway(tall, wide), [570, 256]);
        assert_eq!(halfway(wide, tall), [570, 256]);
        assert_eq!(halfway([1000, 700], [992, 704]), [992, 700]);
    }
}
