//! The four formats in which producers compress the body of a message.

use std::io::Read;

use bytes::Bytes;

use super::proto::{CompressionType, MessageMetadata};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum CompressionError {
    #[error("its compression, type {0}, is unknown")]
    Unknown(i32),
    #[error("it would take {bytes} bytes, and the limit is {bytes_max}")]
    TooLarge { bytes: usize, bytes_max: usize },
    #[error("it does not decompress to the {0} bytes that its metadata claims")]
    Damaged(usize),
}

/// The body as it was before compression, which must have exactly the size that the metadata
/// gives. That size is checked against `bytes_max` before anything is allocated. A body that is not
/// compressed is returned as it is, whatever its size.
pub fn decompress(
    metadata: &MessageMetadata,
    compressed: &Bytes,
    bytes_max: usize,
) -> Result<Bytes, CompressionError> {
    let number = metadata.compression.unwrap_or_default();
    let codec = CompressionType::try_from(number).map_err(|_| CompressionError::Unknown(number))?;
    let expand: fn(&[u8], &mut [u8]) -> Option<usize> = match codec {
        CompressionType::None => return Ok(compressed.clone()),
        CompressionType::Lz4 => |from, to| lz4_flex::block::decompress_into(from, to).ok(),
        CompressionType::Snappy => |from, to| snap::raw::Decoder::new().decompress(from, to).ok(),
        CompressionType::Zlib => expand_zlib,
        CompressionType::Zstd => expand_zstd,
    };
    let bytes = metadata.uncompressed_size() as usize;
    if bytes > bytes_max {
        return Err(CompressionError::TooLarge { bytes, bytes_max });
    }
    // An empty body need not be a valid stream: the Go client too skips decompressing it.
    if bytes == 0 && compressed.is_empty() {
        return Ok(Bytes::new());
    }
    let mut body = vec![0; bytes];
    match expand(compressed, &mut body) {
        Some(produced) if produced == bytes => Ok(body.into()),
        _ => Err(CompressionError::Damaged(bytes)),
    }
}

/// Counts one byte more than fits, if there is one. The Java client flushes its stream without
/// finishing it, so an error beyond the end means nothing.
fn expand_zlib(compressed: &[u8], body: &mut [u8]) -> Option<usize> {
    let mut stream = flate2::read::ZlibDecoder::new(compressed);
    stream.read_exact(body).ok()?;
    Some(body.len() + stream.read(&mut [0]).unwrap_or(0))
}

fn expand_zstd(compressed: &[u8], body: &mut [u8]) -> Option<usize> {
    let mut decoder = ruzstd::decoding::FrameDecoder::new();
    decoder.decode_all(compressed, body).ok()
}

/// Compresses a body with LZ4, which is quick and which every client reads, and says so in its
/// metadata.
pub fn compress(metadata: &mut MessageMetadata, body: &[u8]) -> Vec<u8> {
    compress_as(CompressionType::Lz4, metadata, body)
}

/// Likewise in any format. The body is smaller than 2 GiB.
pub fn compress_as(codec: CompressionType, metadata: &mut MessageMetadata, body: &[u8]) -> Vec<u8> {
    metadata.set_compression(codec);
    metadata.uncompressed_size = Some(body.len() as u32);
    match codec {
        CompressionType::None => body.to_vec(),
        CompressionType::Lz4 => lz4_flex::block::compress(body),
        CompressionType::Snappy => {
            let packed = snap::raw::Encoder::new().compress_vec(body);
            packed.expect("Snappy takes up to 3 GiB")
        }
        CompressionType::Zlib => {
            let mut packed = Vec::new();
            let mut stream = flate2::bufread::ZlibEncoder::new(body, flate2::Compression::fast());
            (stream.read_to_end(&mut packed)).expect("reading a slice cannot fail");
            packed
        }
        CompressionType::Zstd => {
            ruzstd::encoding::compress_to_vec(body, ruzstd::encoding::CompressionLevel::Fastest)
        }
    }
}
