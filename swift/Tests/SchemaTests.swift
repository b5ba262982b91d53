import Foundation
import XCTest

@testable import AneLlama

final class SchemaTests: XCTestCase {
  func testATypeGivesItsSchemaInItsOrder() throws {
    enum Size: String, Decodable, CaseIterable { case small, large }
    struct Line: Decodable {
      let size: Size
      let count: UInt8
    }
    struct Order: Decodable {
      let note: String?
      let lines: [Line]
      let prices: [String: Double?]
      let due: Date
    }
    let line =
      #"{"type": "object", "properties": {"size": {"enum": ["small", "large"]}, "#
      + #""count": {"type": "integer", "minimum": 0, "maximum": 255}}, "#
      + #""required": ["size", "count"]}"#
    let expected =
      #"{"type": "object", "properties": {"note": {"type": "string"}, "#
      + #""lines": {"type": "array", "items": \#(line)}, "prices": {"type": "object", "#
      + #""additionalProperties": {"anyOf": [{"type": "number"}, {"type": "null"}]}}, "#
      + #""due": {"type": "string", "format": "date-time"}}, "#
      + #""required": ["lines", "prices", "due"]}"#
    XCTAssertEqual(try jsonSchema(of: Order.self), expected)
    XCTAssertEqual(try jsonSchema(of: Int.self), #"{"type": "integer"}"#)
  }

  func testATypeThatCannotBeWatchedIsRefusedWithTheWayOut() {
    enum Hidden: String, Decodable { case one }
    struct Tree: Decodable { let children: [Tree] }
    for type in [Hidden.self, Tree.self, Set<Int>.self] as [any Decodable.Type] {
      XCTAssertThrowsError(try jsonSchema(of: type)) {
        XCTAssert("\($0)".contains("write the schema out"))
      }
    }
  }

  func testQuotingKeepsAnyText() throws {
    let text = "a\"\\\n\0\u{1F} é🦙"
    XCTAssertEqual(try JSONDecoder().decode(String.self, from: Data(text.quoted.utf8)), text)
  }

  func testOneProductOffTheNeuralEngineIsAFallBack() {
    XCTAssertEqual(Placement(products: 7, onNeuralEngine: 7), .neuralEngine)
    XCTAssert("\(Placement(products: 7, onNeuralEngine: 6))".contains("1 of 7"))
  }
}
