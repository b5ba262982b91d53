import Foundation

func jsonDecoder() -> JSONDecoder {
  let decoder = JSONDecoder()
  decoder.dateDecodingStrategy = .iso8601
  return decoder
}

/// The JSON schema of a type, found by watching what its decoding asks for. That covers structs,
/// optionals, arrays, dictionaries by text, dates, UUIDs, and enums that are `CaseIterable`.
public func jsonSchema(of type: any Decodable.Type) throws -> String {
  let node = SchemaNode(depth: 0)
  do {
    _ = try node.sample(of: type)
  } catch {
    throw LanguageModelError.badArgument(
      "\(type) gives no JSON schema: \(error) Make its enums CaseIterable with raw values, "
        + "or write the schema out.")
  }
  return node.schema
}

private protocol ArrayType { static var element: any Decodable.Type { get } }
extension Array: ArrayType where Element: Decodable {
  fileprivate static var element: any Decodable.Type { Element.self }
}

private protocol DictionaryType { static var value: any Decodable.Type { get } }
extension Dictionary: DictionaryType where Key == String, Value: Decodable {
  fileprivate static var value: any Decodable.Type { Value.self }
}

private protocol OptionalType: ExpressibleByNilLiteral {
  static var wrapped: any Decodable.Type { get }
}
extension Optional: OptionalType where Wrapped: Decodable {
  fileprivate static var wrapped: any Decodable.Type { Wrapped.self }
}

private struct Unknowable: Error, CustomStringConvertible { let description: String }

private func typed(_ name: String, _ others: (String, String)...) -> String {
  jsonObject([("type", name.quoted)] + others)
}

/// A decoder that makes up a value, and notes its schema.
private final class SchemaNode: Decoder, SingleValueDecodingContainer {
  /// A type that holds itself would go on for ever.
  static let deepest = 16

  let codingPath: [any CodingKey] = []
  let userInfo: [CodingUserInfoKey: Any] = [:]
  private let depth: Int
  private var whole: String?
  private var properties: [(String, String)] = []
  private var required: [String] = []

  init(depth: Int) { self.depth = depth }

  var schema: String {
    whole
      ?? typed("object", ("properties", jsonObject(properties)), ("required", jsonList(required)))
  }

  func sample<Value: Decodable>(of type: Value.Type) throws -> Value {
    guard depth < Self.deepest else { throw Unknowable(description: "\(type) holds itself.") }
    guard let (schema, value) = try known(type) else { return try Value(from: self) }
    whole = schema
    return try value as? Value ?? Value(from: self)
  }

  func property<Value: Decodable>(
    _ key: any CodingKey, of type: Value.Type, isRequired: Bool
  ) throws -> Value {
    let node = SchemaNode(depth: depth + 1)
    let value = try node.sample(of: type)
    properties.append((key.stringValue, node.schema))
    if isRequired { required.append(key.stringValue.quoted) }
    return value
  }

  private func inner(_ type: any Decodable.Type) throws -> String {
    let node = SchemaNode(depth: depth + 1)
    _ = try node.sample(of: type)
    return node.schema
  }

  /// A schema and a value, for the types whose own decoding would not show theirs.
  private func known(_ type: any Decodable.Type) throws -> (String, Any)? {
    switch type {
    case is String.Type: (typed("string"), "")
    case is Bool.Type: (typed("boolean"), false)
    case is Double.Type: (typed("number"), 0.0)
    case is Float.Type: (typed("number"), Float(0))
    case is Decimal.Type: (typed("number"), Decimal(0))
    case is Date.Type: (typed("string", ("format", "date-time".quoted)), Date())
    case is UUID.Type: (typed("string", ("format", "uuid".quoted)), UUID())
    case let type as any FixedWidthInteger.Type: integer(type)
    case let type as any (CaseIterable & RawRepresentable).Type: try cases(type)
    case let type as any ArrayType.Type:
      (typed("array", ("items", try inner(type.element))), [Any]())
    case let type as any DictionaryType.Type:
      (typed("object", ("additionalProperties", try inner(type.value))), [String: Any]())
    case let type as any OptionalType.Type:
      (
        jsonObject([("anyOf", jsonList([try inner(type.wrapped), typed("null")]))]),
        type.init(nilLiteral: ())
      )
    default: nil
    }
  }

  /// The runner's integers always fit 64 bits.
  private func integer<Whole: FixedWidthInteger>(_ type: Whole.Type) -> (String, Any) {
    var members = [("type", "integer".quoted)]
    let isNarrow = Whole.bitWidth < Int64.bitWidth
    if isNarrow || !Whole.isSigned { members.append(("minimum", String(Whole.min))) }
    if isNarrow { members.append(("maximum", String(Whole.max))) }
    return (jsonObject(members), Whole.zero)
  }

  private func cases<Enum: CaseIterable & RawRepresentable>(_ type: Enum.Type) throws -> (
    String, Any
  ) {
    guard let first = Enum.allCases.first else {
      throw Unknowable(description: "\(type) has no case.")
    }
    let values = Enum.allCases.map { ($0.rawValue as? String)?.quoted ?? "\($0.rawValue)" }
    return (jsonObject([("enum", jsonList(values))]), first)
  }

  func container<Key>(keyedBy type: Key.Type) -> KeyedDecodingContainer<Key> {
    KeyedDecodingContainer(Properties(node: self))
  }
  func unkeyedContainer() throws -> any UnkeyedDecodingContainer {
    throw Unknowable(description: "it decodes a list that is no array.")
  }
  func singleValueContainer() -> any SingleValueDecodingContainer { self }
  func decodeNil() -> Bool { false }
  func decode<Value: Decodable>(_ type: Value.Type) throws -> Value { try sample(of: type) }
}

private final class Properties<Key: CodingKey>: KeyedDecodingContainerProtocol {
  let codingPath: [any CodingKey] = []
  let allKeys: [Key] = []
  private let node: SchemaNode
  /// `decodeIfPresent` asks whether a key is there before it decodes it.
  private var optionalKeys: Set<String> = []
  private var nested: Unknowable { Unknowable(description: "it decodes a nested container.") }

  init(node: SchemaNode) { self.node = node }

  func contains(_ key: Key) -> Bool {
    optionalKeys.insert(key.stringValue)
    return true
  }
  func decodeNil(forKey key: Key) -> Bool { false }
  func decode<Value: Decodable>(_ type: Value.Type, forKey key: Key) throws -> Value {
    try node.property(key, of: type, isRequired: !optionalKeys.contains(key.stringValue))
  }
  func nestedContainer<Inner>(keyedBy type: Inner.Type, forKey key: Key) throws
    -> KeyedDecodingContainer<Inner>
  { throw nested }
  func nestedUnkeyedContainer(forKey key: Key) throws -> any UnkeyedDecodingContainer {
    throw nested
  }
  func superDecoder() throws -> any Decoder { throw nested }
  func superDecoder(forKey key: Key) throws -> any Decoder { throw nested }
}
