import AneLlama
import Foundation

guard CommandLine.arguments.count == 2 else { fatalError("usage: Example MODEL.pte") }
let model = try await LanguageModel(contentsOf: URL(filePath: CommandLine.arguments[1]))
if case .fellBack(let reason) = try await model.placement() {
  print("Not on the Neural Engine: \(reason)")
}
let options = GenerationOptions(temperature: 0, maxTokens: 96)

// An answer as it is written.
let chat = ChatSession(model, instructions: "Answer in one sentence.", options: options)
for try await text in chat.streamResponse(to: "What is the capital of France?") {
  print(text, terminator: "")
}
print()

// An answer of a type.
enum Continent: String, Decodable, CaseIterable {
  case africa = "Africa"
  case asia = "Asia"
  case europe = "Europe"
}
struct Place: Decodable { let continent: Continent }
let place = try await chat.respond(to: "On which continent is it?", generating: Place.self)
print("Continent: \(place.continent.rawValue)")

// A tool.
let weather = Tool(name: "weather", description: "Today's weather") { (place: Place) in
  print("Asked for the weather in \(place.continent.rawValue)")
  return "Sunny, 21 degrees"
}
let agent = ChatSession(model, options: options, tools: [weather], describesTools: true)
print(try await agent.respond(to: "How is the weather in Asia?", toolChoice: .required))
