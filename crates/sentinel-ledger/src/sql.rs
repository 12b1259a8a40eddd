//! Statement parameters and result rows, in one representation for both databases.

use std::{borrow::Cow, fmt::Display, str::FromStr};

use jiff::Timestamp;
use rusqlite::types::{FromSql, FromSqlError, ValueRef};
use sentinel_core::money::Usd;

use crate::{SqlResult, backend::postgres::PgValue};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SqlType {
    Integer,
    Text,
    Blob,
}

/// A parameter's value. NULL has a type too, so PostgreSQL never has to infer one.
#[derive(Clone, Debug)]
pub(crate) enum SqlValue<'a> {
    Null(SqlType),
    Integer(i64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

/// The parameters of one execution of a statement.
pub(crate) type OwnedParams = Vec<SqlValue<'static>>;

impl SqlValue<'_> {
    pub(crate) fn sql_type(&self) -> SqlType {
        match self {
            Self::Null(sql_type) => *sql_type,
            Self::Integer(_) => SqlType::Integer,
            Self::Text(_) => SqlType::Text,
            Self::Blob(_) => SqlType::Blob,
        }
    }

    pub(crate) fn into_owned(self) -> SqlValue<'static> {
        match self {
            Self::Null(sql_type) => SqlValue::Null(sql_type),
            Self::Integer(number) => SqlValue::Integer(number),
            Self::Text(text) => SqlValue::Text(text.into_owned().into()),
            Self::Blob(bytes) => SqlValue::Blob(bytes.into_owned().into()),
        }
    }
}

/// A type that can be bound to a parameter.
pub(crate) trait SqlParam {
    const SQL_TYPE: SqlType;

    fn to_sql_value(&self) -> SqlValue<'_>;
}

macro_rules! impl_sql_param {
    ($sql_type:ident, |$input:ident| $value:expr, $($type:ty),+) => {$(
        impl SqlParam for $type {
            const SQL_TYPE: SqlType = SqlType::$sql_type;

            fn to_sql_value(&self) -> SqlValue<'_> {
                let $input = self;
                SqlValue::$sql_type($value.into())
            }
        }
    )+};
}

impl_sql_param!(Integer, |number| *number, bool, u8, u16, u32, i32, i64);
impl_sql_param!(Integer, |timestamp| timestamp.as_millisecond(), Timestamp);
impl_sql_param!(Text, |text| AsRef::<str>::as_ref(text), str, String);
impl_sql_param!(Text, |value| value.to_string(), Usd, sentinel_core::host::Host, jiff::civil::Date);
impl_sql_param!(Blob, |bytes| AsRef::<[u8]>::as_ref(bytes), [u8], [u8; 32], alloy_primitives::B256);

impl<T: SqlParam + ?Sized> SqlParam for &T {
    const SQL_TYPE: SqlType = T::SQL_TYPE;

    fn to_sql_value(&self) -> SqlValue<'_> {
        T::to_sql_value(self)
    }
}

impl<T: SqlParam> SqlParam for Option<T> {
    const SQL_TYPE: SqlType = T::SQL_TYPE;

    fn to_sql_value(&self) -> SqlValue<'_> {
        self.as_ref().map_or(SqlValue::Null(T::SQL_TYPE), T::to_sql_value)
    }
}

/// Borrows values as the parameters `$1`, `$2` and so on.
macro_rules! params {
    ($($param:expr),+ $(,)?) => { &[$($crate::sql::SqlParam::to_sql_value(&$param)),+] };
}
pub(crate) use params;

/// Copies values into [`OwnedParams`].
macro_rules! owned_params {
    ($($param:expr),+ $(,)?) => { vec![$($crate::sql::SqlParam::to_sql_value(&$param).into_owned()),+] };
}
pub(crate) use owned_params;

/// A result row of either database.
pub(crate) enum SqlRow<'a> {
    /// The row and its column names, which may be empty. SQLite is slow to look up a name.
    Sqlite(&'a rusqlite::Row<'a>, &'a [String]),
    Postgres(&'a tokio_postgres::Row),
}

impl SqlRow<'_> {
    pub(crate) fn get<C: ColumnSelector, T: FromColumn>(&self, column: C) -> SqlResult<T> {
        Ok(T::from_column(self.get_ref(column)?)?)
    }

    pub(crate) fn get_str(&self, column: impl ColumnSelector) -> SqlResult<&str> {
        Ok(self.get_ref(column)?.as_str()?)
    }

    /// Parses the text in `column`.
    pub(crate) fn parse<T: FromStr>(&self, column: impl ColumnSelector) -> SqlResult<T> {
        self.get_str(column)?.parse().map_err(|_| FromSqlError::InvalidType.into())
    }

    pub(crate) fn get_ref(&self, column: impl ColumnSelector) -> SqlResult<ValueRef<'_>> {
        Ok(match self {
            Self::Sqlite(row, names) => match column.find_index(names) {
                Some(index) => row.get_ref(index)?,
                None => row.get_ref(column)?,
            },
            Self::Postgres(row) => row.try_get::<_, PgValue>(column)?.0,
        })
    }
}

/// A column's index or name.
pub(crate) trait ColumnSelector: rusqlite::RowIndex + tokio_postgres::row::RowIndex + Display {
    fn find_index(&self, names: &[String]) -> Option<usize>;
}

impl ColumnSelector for usize {
    fn find_index(&self, _names: &[String]) -> Option<usize> {
        Some(*self)
    }
}

impl ColumnSelector for &str {
    fn find_index(&self, names: &[String]) -> Option<usize> {
        names.iter().position(|name| name == self)
    }
}

/// A type that a column of either database converts to.
pub(crate) trait FromColumn: Sized {
    fn from_column(value: ValueRef<'_>) -> Result<Self, FromSqlError>;
}

macro_rules! impl_from_column {
    ($($type:ty),+) => {$(
        impl FromColumn for $type {
            fn from_column(value: ValueRef<'_>) -> Result<Self, FromSqlError> {
                Self::column_result(value)
            }
        }
    )+};
}
impl_from_column!(bool, u8, u16, u32, i32, i64, String);

impl<const N: usize> FromColumn for [u8; N] {
    fn from_column(value: ValueRef<'_>) -> Result<Self, FromSqlError> {
        Self::column_result(value)
    }
}

impl FromColumn for alloy_primitives::B256 {
    fn from_column(value: ValueRef<'_>) -> Result<Self, FromSqlError> {
        FromColumn::from_column(value).map(Self::new)
    }
}

impl<T: FromColumn> FromColumn for Option<T> {
    fn from_column(value: ValueRef<'_>) -> Result<Self, FromSqlError> {
        if value == ValueRef::Null { Ok(None) } else { T::from_column(value).map(Some) }
    }
}

impl FromColumn for Usd {
    fn from_column(value: ValueRef<'_>) -> Result<Self, FromSqlError> {
        value.as_str()?.parse().map_err(FromSqlError::other)
    }
}

/// A timestamp is stored as Unix milliseconds.
impl FromColumn for Timestamp {
    fn from_column(value: ValueRef<'_>) -> Result<Self, FromSqlError> {
        let milliseconds = value.as_i64()?;
        Self::from_millisecond(milliseconds).map_err(|_| FromSqlError::OutOfRange(milliseconds))
    }
}

/// Defines an enum whose variants are stored and serialized as the given strings.
macro_rules! string_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $text)] $variant,)*
        }

        impl $name {
            /// Returns the string that is stored and shown.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl $crate::sql::SqlParam for $name {
            const SQL_TYPE: $crate::sql::SqlType = $crate::sql::SqlType::Text;

            fn to_sql_value(&self) -> $crate::sql::SqlValue<'_> {
                $crate::sql::SqlValue::Text(self.as_str().into())
            }
        }

        impl $crate::sql::FromColumn for $name {
            fn from_column(value: rusqlite::types::ValueRef<'_>) -> rusqlite::types::FromSqlResult<Self> {
                match value.as_str()? {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(rusqlite::types::FromSqlError::InvalidType),
                }
            }
        }
    };
}
pub(crate) use string_enum;
