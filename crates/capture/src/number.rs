//! Numbers as spreadsheets and data frames export them: `6758`, `6758.0` or `"6758"`.

use serde::Deserialize;
use serde_json::{Number, Value};

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Real(pub(crate) f64);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value", bound = "T: TryFrom<u64>")]
pub(crate) struct Count<T>(pub(crate) T);

fn number(value: Value) -> Result<Number, &'static str> {
    match value {
        Value::Number(number) => Ok(number),
        Value::String(text) => text.trim().parse().map_err(|_| "it is a text that is not a plain number"),
        _ => Err("it is not a number"),
    }
}

impl TryFrom<Value> for Real {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        number(value)?.as_f64().map(Self).ok_or("it is out of range")
    }
}

impl<T: TryFrom<u64>> TryFrom<Value> for Count<T> {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let number = number(value)?;
        // A larger one has lost digits, and may stand for several ids.
        let is_exact =
            |it: &f64| it.fract() == 0.0 && (0.0..(1_u64 << f64::MANTISSA_DIGITS) as f64).contains(it);
        let whole = number.as_u64().or_else(|| number.as_f64().filter(is_exact).map(|it| it as u64));
        let whole = whole.ok_or("it is not a whole number from 0 up")?;
        T::try_from(whole).map(Self).map_err(|_| "it is too large")
    }
}
