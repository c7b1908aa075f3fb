openapi: 3.1.0
info: {title: jev-dataset, version: "1"}
paths:
  /v1/systemone:
    post:
      summary: Answer questions about a state
      description: >-
        The body may be compressed with gzip or zstd, and holds at most 4 MiB, before and after that. Questions that
        are not the model's own may have 4,096 options and 262,144 characters in all.
      security: [{key: []}, {}]
      parameters:
        - {name: explain, in: query, schema: {type: boolean}, description: As in the body.}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Request"}
            example:
              state: My parcel is late.
              questions: {late: {type: noul, instructions: "Is the parcel late?"}}
      responses:
        "200":
          description: The answers
          headers: {x-typesafe-request-id: {$ref: "#/components/headers/RequestId"}}
          content: {application/json: {schema: {$ref: "#/components/schemas/Response"}}}
        "400": {$ref: "#/components/responses/Refusal", description: The body cannot be read.}
        "401": {$ref: "#/components/responses/Refusal", description: The key is missing or wrong.}
        "408": {$ref: "#/components/responses/Refusal", description: The body came too slowly.}
        "413": {$ref: "#/components/responses/Refusal", description: The body or its questions pass a limit.}
        "415": {$ref: "#/components/responses/Refusal", description: The compression is unknown.}
        "422": {$ref: "#/components/responses/Refusal", description: The request cannot be answered.}
        "429": {$ref: "#/components/responses/Refusal", description: The queue is full.}
        "500": {$ref: "#/components/responses/Refusal", description: The model failed.}
        "503": {$ref: "#/components/responses/Refusal", description: The server is stopping.}
  /v1/decisions:
    post:
      summary: Answer questions about an input, as OpenAI's API does
      description: >-
        The types of the `openai` package describe the request and the response. Images are refused, and `model` is not
        read. Each answer also has `needs_review` and `review_reason`. The limits are those of /v1/systemone.
      security: [{key: []}, {}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [input, questions]}
            example:
              input: My parcel is late.
              questions: [{type: predicate, name: late, instructions: "Is the parcel late?"}]
      responses:
        "200": {description: "The answers, in the order of the questions"}
        default: {description: "A refusal with its cause in `error.message`. Its status is as above, but 400 for 422."}
  /v1/models:
    get:
      summary: Name the model
      security: [{key: []}, {}]
      responses:
        "200":
          description: One model
          content: {application/json: {schema: {$ref: "#/components/schemas/Models"}}}
        "401": {$ref: "#/components/responses/Refusal", description: The key is missing or wrong.}
  /health:
    get:
      summary: Say that the model is warm
      responses:
        "200":
          description: It is
          content: {application/json: {schema: {$ref: "#/components/schemas/Health"}}}
  /metrics:
    get: {summary: Give the Prometheus metrics, responses: {"200": {description: The metrics, as text}}}
components:
  securitySchemes:
    key: {type: http, scheme: bearer, description: Needed if the server was started with JEV_API_KEY.}
  headers:
    RequestId: {schema: {type: string}, description: Every response has one of its own.}
  responses:
    Refusal:
      description: The request was refused.
      headers: {x-typesafe-request-id: {$ref: "#/components/headers/RequestId"}}
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
  schemas:
    Refusal:
      type: object
      properties: {detail: {type: string, description: The cause.}}
    Health:
      type: object
      properties: {status: {const: ok}, model: {type: string}}
    Models:
      type: object
      properties:
        models:
          type: array
          items:
            type: object
            properties: {name: {type: string}, description: {type: string}, release_date: {type: string, format: date}}
        object: {const: list}
        data: {type: array, items: {type: object}, description: The same model as OpenAI's client lists it.}
    Request:
      type: object
      required: [state]
      properties:
        state: {type: [string, object, array]}
        questions:
          description: By default they are the model's own.
          type: object
          additionalProperties:
            type: object
            required: [type]
            properties:
              type: {enum: [choice, score, noul]}
              instructions: {type: [string, object, array]}
              criteria: {type: [object, array], description: "A choice's options, or a score's levels."}
        id: {description: It comes back in the response.}
        explain: {type: boolean, description: Give each answer its evidence.}
        model: {type: string, description: "It is not read, since a server has one model."}
    Response:
      type: object
      required: [model, answers, usage]
      properties:
        model: {type: string}
        answers: {type: object, additionalProperties: {$ref: "#/components/schemas/Answer"}}
        usage: {type: object, properties: {input_tokens: {type: integer}, output_tokens: {type: integer}}}
        id: {description: "The request's own, if it has one."}
        cut: {type: boolean}
        familiarity: {type: number, minimum: 0, maximum: 1}
        examples:
          description: The most similar labelled rows, if the served Predictor was given some.
          type: array
          items:
            type: object
            properties: {id: {}, state: {}, labels: {type: object}, similarity: {type: number}}
    Answer:
      type: object
      required: [type, needs_review, review_reason]
      properties:
        type: {enum: [choice, score, noul]}
        choice: {type: string}
        score: {type: number}
        noul: {type: number}
        confidence: {type: number}
        legend: {type: object}
        probabilities: {type: object, additionalProperties: {type: number}}
        needs_review: {type: boolean}
        review_reason: {enum: [empty, cut, uncalibrated, unfamiliar, unsure, null]}
        evidence:
          type: array
          items:
            type: object
            properties:
              text: {type: string}
              start: {type: integer}
              end: {type: integer}
              weight: {type: number}
              field: {type: string}
