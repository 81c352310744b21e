//! Sprig's base 64, base 32 and checksums.

use aws_lc_rs::digest::{self, Algorithm};
use data_encoding::{BASE32, BASE64, Encoding};

use super::call::Parameter::Text;
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::text::hex;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    fixed("b64enc", &[Text], |call| Ok(Value::string(BASE64.encode(call.bytes(0)?)))),
    fixed("b32enc", &[Text], |call| Ok(Value::string(BASE32.encode(call.bytes(0)?)))),
    fixed("b64dec", &[Text], |call| decode(call.bytes(0)?, &BASE64).map(Value::string)),
    fixed("b32dec", &[Text], |call| decode(call.bytes(0)?, &BASE32).map(Value::string)),
    fixed("sha1sum", &[Text], |call| checksum(call, &digest::SHA1_FOR_LEGACY_USE_ONLY)),
    fixed("sha256sum", &[Text], |call| checksum(call, &digest::SHA256)),
    fixed("sha512sum", &[Text], |call| checksum(call, &digest::SHA512)),
    fixed("adler32sum", &[Text], |call| {
        const MODULUS: u32 = 65521;
        let (low, high) = call.bytes(0)?.iter().fold((1, 0), |(low, high): (u32, u32), byte| {
            let low = (low + u32::from(*byte)) % MODULUS;
            (low, (high + low) % MODULUS)
        });
        Ok(Value::string((high << 16 | low).to_string()))
    }),
];

fn checksum(call: &Call, algorithm: &'static Algorithm) -> Result<Value> {
    Ok(Value::string(hex(digest::digest(algorithm, call.bytes(0)?).as_ref())))
}

/// For bad input `b64dec` and `b32dec` in sprig return the text of Go's error as if it were the result. That is refused here.
pub fn decode(text: &[u8], encoding: &Encoding) -> Result<Vec<u8>> {
    const MALFORMED: &str = "the text is not in that encoding";
    let symbols: Vec<u8> = text.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
    if symbols.iter().skip_while(|symbol| **symbol != b'=').any(|symbol| *symbol != b'=') {
        return Err(MALFORMED.into());
    }
    let mut lenient = encoding.specification();
    lenient.check_trailing_bits = false;
    let decoded = lenient.encoding().ok().and_then(|encoding| encoding.decode(&symbols).ok());
    decoded.ok_or_else(|| MALFORMED.into())
}
