//! Sprig's `decryptAES`.

use aws_lc_rs::cipher::{AES_256, DecryptingKey, DecryptionContext, UnboundCipherKey};
use data_encoding::BASE64;

use super::call::Parameter::Text;
use super::call::{Call, Function, fixed};
use super::encodings;
use crate::Result;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[fixed("decryptAES", &[Text, Text], decrypt)];

fn decrypt(call: &Call) -> Result<Value> {
    let (password, text) = (call.bytes(0)?, call.bytes(1)?);
    if text.is_empty() {
        return Ok(Value::string(""));
    }
    let mut message = encodings::decode(text, &BASE64)?;
    let plain = open(password, &mut message).ok_or("the text cannot be decrypted with that password")?;
    Ok(Value::string(plain))
}

/// AES-256 in CBC mode. The key is the password, cut or filled with zeros to 32 bytes, and the message starts with its
/// initialization vector.
fn open<'a>(password: &[u8], message: &'a mut [u8]) -> Option<&'a [u8]> {
    let key: [u8; 32] = std::array::from_fn(|position| password.get(position).copied().unwrap_or(0));
    let cipher = DecryptingKey::cbc(UnboundCipherKey::new(&AES_256, &key).ok()?).ok()?;
    let (vector, blocks) = message.split_first_chunk_mut::<16>()?;
    let padded: &[u8] = cipher.decrypt(blocks, DecryptionContext::Iv128((*vector).into())).ok()?;
    // Sprig trusts the last byte to be the length of the padding, so a wrong password may give noise and no error.
    padded.get(..padded.len().checked_sub((*padded.last()?).into())?)
}
